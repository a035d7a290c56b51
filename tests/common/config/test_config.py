import codecs
from pathlib import Path

import pytest

from fedmeadow.common.config.file import parse_overrides, read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.strategies.experiment import make_experiment

ROOT = Path(__file__).parents[3]
TEXT = 'method = "fedprox+lda"\n# café\n[train]\nlr = 0.5\n[fedprox]\nmu = 1\n'


def load(*assignments, file=None):
    return make_experiment(read_tables(file, parse_overrides(assignments)))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("round=3", "Did you mean 'rounds'"),
        ("train.batch_size=3", "Did you mean 'train.batch-size'"),
        ("trian.lr=3", "Did you mean 'train'"),
        ("lr=3", "Did you mean 'train.lr'"),
        ("train.alpha=3", "Did you mean 'partition.alpha'"),
        ("ccvr.min_cont=3", "Did you mean 'ccvr.min-count'"),
        ("moon.m=3", "Did you mean 'moon.mu'"),
        ("options.moon=3", "Unknown key 'options'"),
        ("fedavg.lr=3", "Unknown key 'fedavg.lr'"),
        ("method=fedavg+cvr", "Did you mean 'ccvr'"),
        ("method=fedavg+", "Unknown method ''"),
        ("method=ccvr+ccvr", "'ccvr' is named twice"),
        ("method=fedavgm+fedadam", "'fedavgm' and 'fedadam' cannot be combined"),
        ("model.name=resnet-18", "Did you mean 'resnet18'"),
        ("partition.scheme=dirichlett", "Did you mean 'dirichlet'"),
        ("partition.alpha=0", "partition.alpha = 0"),
        ("train.lr=nan", "train.lr = nan"),
        ("train.lr=0,1", "train.lr = '0,1'"),
        ("rounds=true", "rounds = True"),
        ("rounds=-1", "rounds = -1"),
        ("train=3", "'train' is a table"),
        ("rounds.x=3", "rounds = "),
        ("data.image-size=8", "'cnn' needs at least 16"),
        ("method=local+ccvr", "share no backbone"),
        ("method=fedloge+fedbabu", "both set the head"),
        ("method=fedpw+afl", "unless fedpw.aw = false"),
        ("method=qfedavg+fedpw", "unless fedpw.aw = false"),
        ("method=fedheal+fedpw", "cannot be combined"),
        ("fedpw.mask-rate=0.95", "must not be above max-mask-rate"),
        ("fedpw.momentum=0", "fedpw.momentum = 0"),
        ("data.source=[digits,digits]", "lists a source twice"),
        ("format=4", "format = 4"),
        ("rounds", "Expected KEY=VALUE"),
    ],
)
def test_a_mistake_is_named_with_its_mend(assignment, message):
    with pytest.raises(InputError, match=message):
        load(assignment)


def test_overrides_need_no_quotes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    experiment = load("method=FedAvg + LDA", "data.source=2024", "train.lr=.5", "train.clip=2")
    assert experiment.method == "fedavg+lda"
    assert experiment.data.source == str(tmp_path / "2024")
    assert (experiment.train.lr, experiment.train.clip) == (0.5, 2.0)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
    ],
)
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, saved):
    (tmp_path / "clean.toml").write_text(TEXT, encoding="utf-8")
    (tmp_path / "saved.toml").write_bytes(saved)
    experiment = load(file=tmp_path / "saved.toml")
    assert experiment == load(file=tmp_path / "clean.toml")
    assert experiment.options["fedprox"] == {"mu": 1.0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"rounds = 1\nseed = ", "not valid TOML"),
        (b'[data]\nsource = "C:\\Users\\me"', "single quotes"),
        (b"rounds = 1\n# caf\xe9", "is not UTF-8"),
        (b"#" * (1 << 21), "limit of 1 MiB"),
    ],
    ids=["syntax", "backslash", "encoding", "size"],
)
def test_an_unreadable_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.toml.*{message}"):
        load(file=tmp_path / "bad.toml")


def test_paths_in_a_file_are_relative_to_it(tmp_path):
    (tmp_path / "my" / "images").mkdir(parents=True)
    (tmp_path / "e.toml").write_text("[data]\nsource = 'my\\images'")
    assert load(file=tmp_path / "e.toml").data.source == str(tmp_path / "my" / "images")


@pytest.mark.parametrize(
    "file",
    sorted(file for file in ROOT.glob("examples/**/*.toml") if file.name != "pyproject.toml"),
    ids=lambda file: file.name,
)
def test_the_examples_are_valid_and_survive_resolving(file):
    experiment = load(file=file)
    assert make_experiment(experiment.to_tables()) == experiment
