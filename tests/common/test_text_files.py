"""Encodings of manifests, classes.txt and experiment files."""

from itertools import combinations
from pathlib import Path

import pytest
from data_files import load, notes_of, pictures, write_idx, write_source
from row_files import federation

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.file import parse_overrides, read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images.source import CachedSource
from fedmeadow.common.notices import Notices
from fedmeadow.common.text_file import decode_text, read_text
from fedmeadow.strategies.experiment import make_experiment

WESTERN = ["Größe", "café", "naïve", "señal", "São João", "blåbær", "é", "Œdème", "5µm", "20°C"]
WESTERN += ["€5", "ÄÖÜ", "“ok”", "Köln–Süd", "½", "µg", "¿qué?", "ações"]  # noqa: RUF001
IID = {"partition.scheme": "iid", "partition.clients": 1}
OTHERS = ["àéîõü", "кошка", "ア", "良性", "złośliwy", "🙂", "# coding: cp1251"]


def decoded(raw, encoding=""):
    return decode_text(Path("a.csv"), raw, encoding, Notices())


def manifest(root, labels, encoding):
    file = Path(write_source(root, "manifest", labels))
    file.write_bytes(file.read_bytes().decode().encode(encoding))
    return str(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.sampled
def test_short_western_manifests_keep_their_names(tmp_path, encoding):
    for number, names in enumerate([*combinations(WESTERN, 1), *combinations(WESTERN, 2)]):
        index = CachedSource(manifest(tmp_path / str(number), names, encoding)).index
        assert tuple(index.targets.names[label] for label in index.targets.values.tolist()) == names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_is_never_taken_for_another_encoding(tmp_path, encoding):
    texts = [f"{a}\n{b}" * n for a, b in combinations(WESTERN + OTHERS, 2) for n in (1, 300)]
    for text in ["", "a", "\x1b[2J", "+/v8", *texts]:
        (tmp_path / "a").write_bytes(("\ufeff" * encoding.endswith("be") + text).encode(encoding))
        assert read_text(tmp_path / "a") == text
        assert decoded((tmp_path / "a").read_bytes()) == text
        assert decoded((tmp_path / "a").read_bytes(), "windows-1250") == text


@pytest.mark.parametrize(
    ("labels", "encoding", "said"),
    [
        (["café", "tea"], "utf-16", "list.csv as UTF-16."),
        (["café", "tea"], "cp1252", "list.csv as Windows-1252."),
    ],
)
def test_a_manifests_encoding_is_said(tmp_path, labels, encoding, said):
    assert said in notes_of(manifest(tmp_path / "other", labels * 5, encoding))
    assert not notes_of(manifest(tmp_path / "usual", labels * 5, "utf-8-sig"))


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["диагноз", "болен", "здоров"]),
        ("gbk", ["诊断", "良性", "恶性"]),
        ("cp932", ["診断", "ねこ", "悪性①"]),
        ("cp949", ["진단", "양성", "악성"]),
        ("cp1250", ["dx", "złośliwy", "b"]),
        ("cp1250", ["příznak", "a", "b"]),
        ("cp1250", ["nem", "nő", "férfi"]),
        ("cp1253", ["dx", "ζωή", "b"]),
        ("cp1254", ["yaş", "a", "b"]),
    ],
)
def test_another_code_page_is_refused_until_it_is_named(encoding, names):
    rows = (f"{20 + n},{n % 7}.5,{names[1 + n % 2]}\n" for n in range(200))
    text = f"age,dose,{names[0]}\n" + "".join(rows)
    with pytest.raises(InputError, match=r"data\.encoding"):
        decoded(text.encode(encoding))
    assert decoded(text.encode(encoding), encoding) == text


@pytest.mark.parametrize(("encoding", "name"), [("cp1250", "łódź"), ("cp850", "Größe")])
def test_the_key_settles_the_code_page(tmp_path, encoding, name):
    source = manifest(tmp_path, [name, "other"] * 5, encoding)
    assert name in federation(source, IID | {"data.encoding": encoding}).pool.spec.classes
    with pytest.raises(InputError, match=r"data\.encoding.*must name a code page"):
        federation(source, {"data.encoding": "base64"})
    with pytest.raises(InputError, match=r"not UTF-8 or ascii text.*data\.encoding"):
        federation(source, IID | {"data.encoding": "ascii"})


def test_an_earlier_run_keeps_the_names_that_it_read():
    assert decoded("болен".encode("cp1251"), Data().read_as_0_3().code_page) == "áîëåí"


@pytest.mark.parametrize("kind", ["npz", "parquet", "idx"])
@pytest.mark.parametrize(("encoding", "said"), [("utf-16", "UTF-16"), ("cp1252", "Windows-1252")])
def test_the_encoding_of_classes_txt_is_said(tmp_path, kind, encoding, said):
    labels = [0, 1] * 5
    (tmp_path / "classes.txt").write_bytes("Größe\r\nseñal\r\n".encode(encoding))
    if kind == "idx":
        federation = load(write_idx(tmp_path, pictures(10), labels))
    else:
        federation = load(write_source(tmp_path, kind, labels))
    assert federation.pool.spec.classes == ("Größe", "señal")
    assert f"classes.txt as {said}." in federation.notes[0]


def test_an_experiment_files_encoding_is_said(tmp_path, caplog):
    (tmp_path / "e.toml").write_bytes("rounds = 2".encode("utf-16"))
    assert read_tables(tmp_path / "e.toml", {}) == {"rounds": 2}
    assert "e.toml as UTF-16." in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rounds = " + "[" * 5000 + "]" * 5000, "deep"),
        ("rounds = " + "{a = " * 5000 + "1" + "}" * 5000, "deep"),
        ("data.source = " + "[" * 400 + "]" * 400, "deep"),
        ("a." * 2000 + "a = 1", "deep"),
        ("rounds = " + "9" * 5000, "TOML|rounds"),
        ('data.source = "a\\u0000"', "cannot be a path"),
        (f'data.source = "{"a" * 5000}"', "cannot be a path|does not exist"),
    ],
    ids=["lists", "tables", "sources", "keys", "digits", "nul", "long"],
)
def test_absurd_toml_is_refused_in_a_file_and_in_an_override(tmp_path, line, message):
    (tmp_path / "e.toml").write_text(line)
    with pytest.raises(InputError, match=message):
        make_experiment(read_tables(tmp_path / "e.toml", {}))
    with pytest.raises(InputError, match=message):
        make_experiment(read_tables(None, parse_overrides([line])))


@pytest.mark.parametrize("start", [b"\xef\xbb\xbfdx\n", "bénin\n".encode()])
def test_a_file_that_is_only_partly_utf_8_is_refused(start):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        decoded(start + "bénin\n".encode("cp1252"))
