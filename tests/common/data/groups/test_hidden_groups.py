"""A unit that repeats is found wherever it shows, and ordinary data runs with no key."""

import re
import tomllib

import numpy as np
import pytest
from data_files import load, load_any, write_image, write_parquet, write_rows

from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.data.reading import USUAL
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.federation import build_federation, build_site
from fedmeadow.common.modalities.text.source import TextSource
from fedmeadow.strategies.experiment import make_experiment

IDS = {
    "number": lambda person, visit: 4000 + person * 37 % 1009,
    "word": lambda person, visit: f"K{person * 37 % 1009}",
    "first part": lambda person, visit: f"{300 + person}_{visit}",
    "before a visit": lambda person, visit: f"P{person:03}-v{visit}",
    "middle part": lambda person, visit: f"phon_R01_S{person:02}_{visit}",
    "last part": lambda person, visit: f"v{visit}-P{person}",
    "signed hash": lambda person, visit: (person + 1) * 2654435761 % 2**32 - 2**31,
    "before a point": lambda person, visit: f"{300 + person}.{visit + 1}",
    "first digits": lambda person, visit: f"{300 + person}{visit + 1:02}",
    "no separator": lambda person, visit: f"S{person}T{visit}",
}


def write_visits(file, heading, cell, people=30, each=5, shuffled=False):
    """Return each row's person. A person's rows are alike, and their label is a coin."""
    rng = np.random.default_rng(people)
    who = np.repeat(np.arange(people), each)
    values = rng.normal(size=(people, 6))[who] + 0.4 * rng.normal(size=(len(who), 6))
    rows = [
        [cell(person, row % each), *values[row].round(3), "ab"[person % 2]]
        for row, person in enumerate(who)
    ]
    order = rng.permutation(len(rows)) if shuffled else np.arange(len(rows))
    write_rows(file, [[heading, *"uvwxyz", "label"], *(rows[place] for place in order)])
    return who[order]


def keys_offered(read, source):
    """Return the keys that the refusal offers, as a user would paste them."""
    with pytest.raises(InputError, match="looks like a group") as refusal:
        read(source)
    offer = str(refusal.value).split(" Set ")[1].split(", or ")[0]
    return {f"data.{k}": v for k, v in tomllib.loads(offer.replace(" and ", "\n"))["data"].items()}


def assert_are_groups(federation, who):
    groups = federation.pool.groups
    assert len(set(zip(groups, who, strict=True))) == len(set(who)) == len(set(groups))
    assert not set(who[federation.test]) & set(np.delete(who, federation.test))


def features(federation):
    return [column.name for column in federation.pool.spec.inputs.columns]


@pytest.mark.parametrize("form", IDS)
def test_a_person_in_an_id_is_refused_with_keys_that_settle_it(tmp_path, form):
    file = tmp_path / "a.csv"
    who = write_visits(file, "Больной", IDS[form], shuffled=True)
    grouped = load_any(str(file), keys_offered(load_any, str(file)))
    assert_are_groups(grouped, who)
    assert features(grouped) == [*"uvwxyz"]
    ungrouped = {"data.group-column": "none", "data.drop-columns": "Больной"}
    assert not load_any(str(file), ungrouped).pool.is_grouped


@pytest.mark.parametrize(("people", "each"), [(150, 2), (40, 25), (6, 1000)])
def test_a_person_is_found_at_any_number_of_rows(tmp_path, people, each):
    write_visits(tmp_path / "a.csv", "wer", IDS["number"], people, each)
    assert keys_offered(load_any, str(tmp_path / "a.csv")) == {"data.group-column": "wer"}


def test_a_person_is_found_where_each_site_counts_from_one(tmp_path):
    file = tmp_path / "a.csv"
    write_visits(file, "wer", lambda person, _: f"{person % 15 + 1},{person // 15}", people=60)
    file.write_text(file.read_text().replace("wer", "wer,site"))
    assert keys_offered(load_any, str(file)) == {"data.group-column": "wer"}


def test_a_person_whom_heading_and_values_both_show_is_kept_together(tmp_path):
    who = write_visits(tmp_path / "a.csv", "subject#", IDS["number"], 20, 25)
    found = load_any(str(tmp_path / "a.csv"))
    assert_are_groups(found, who)
    assert features(found) == [*"uvwxyz"]
    assert "Each is kept on one side" in " ".join(found.notes)


def test_a_budget_lets_no_finding_choose_the_unit(tmp_path):
    write_visits(tmp_path / "a.csv", "subject#", IDS["number"])
    keys = {"data.source": str(tmp_path / "a.csv"), "privacy.epsilon": 4, "data.strict": False}
    keys |= {"data.classes": ["a", "b"], "data.columns": [{"name": "u", "range": [-4, 4]}]}
    with pytest.raises(InputError, match=r"subject#.*privacy\.epsilon that must be settled"):
        build_federation(make_experiment(read_tables(None, keys)), secret=7)


def test_a_run_of_an_earlier_release_keeps_its_rows_apart(tmp_path):
    write_visits(tmp_path / "a.csv", "wer", IDS["number"])
    experiment = make_experiment(read_tables(None, {"data.source": str(tmp_path / "a.csv")}))
    assert not build_federation(experiment, as_0_3=True).pool.is_grouped


def test_the_ids_in_a_usual_group_column_may_hold_the_visit_too(tmp_path):
    who = write_visits(tmp_path / "a.csv", "patient_id", IDS["before a visit"])
    source = str(tmp_path / "a.csv")
    assert_are_groups(load_any(source, keys_offered(load_any, source)), who)


def test_constant_columns_show_a_person_whose_measurements_do_not(tmp_path):
    rng = np.random.default_rng(0)
    who = rng.integers(40, size=400)
    own = np.stack([rng.normal(170, 9, 40), rng.normal(70, 9, 40)], 1).round(1)
    rows = [[f"K{p}", *own[p], *rng.normal(size=20).round(2), rng.choice([*"ab"])] for p in who]
    write_rows(tmp_path / "a.csv", [[*(f"c{n}" for n in range(23)), "label"], *rows])
    assert keys_offered(load_any, str(tmp_path / "a.csv")) == {"data.group-column": "c0"}


def test_an_author_shows_in_texts(tmp_path):
    rng = np.random.default_rng(0)
    rows = []
    for author in rng.permutation(np.repeat(range(30), 6)):
        words = [f"w{author}x{n}" for n in range(5)] + [f"c{n}" for n in rng.integers(99, size=4)]
        rows.append([" ".join(rng.permutation(words)), f"K{author}", rng.choice([*"ab"])])
    write_rows(tmp_path / "a.csv", [["text", "von", "label"], *rows])
    source = TextSource(str(tmp_path / "a.csv"), USUAL)
    assert keys_offered(lambda opened: opened.index, source) == {"data.group-column": "von"}


@pytest.mark.parametrize("seed", range(4))
def test_ordinary_numbers_categories_and_copies_need_no_key(tmp_path, seed):
    rng = np.random.default_rng(seed)
    count = (60, 300, 900, 3000)[seed]
    age = np.sort(rng.integers(20, 90, count))
    ward, breed, code = (rng.integers(kinds, size=count) for kinds in (6, 24, 40))
    values = (age[:, None] - 55) / 10 + rng.normal(size=(count, 6))
    values += rng.normal(size=(6, 6))[ward] + 0.6 * rng.normal(size=(24, 6))[breed]
    columns = [age, 2020 - age, ward, breed, [f"I{n:02}" for n in code], code // 8]
    rows = list(
        zip(*columns, *values.round(2).T, (breed + (rng.random(count) < 0.1)) % 2, strict=True)
    )
    headings = ["age", "born", "ward_no", "breed", "icd", "lipid", *"uvwxyz", "label"]
    write_rows(tmp_path / "a.csv", [headings, *rows, *rows[: count // 3]])
    assert not load_any(str(tmp_path / "a.csv")).pool.is_grouped


def slides(name, count=12, each=8, alike=True):
    """Return paths, pixels and slides. A slide has a stain, which says nothing of its class."""
    rng = np.random.default_rng(0)
    who = np.array([slide for label in (0, 1) for slide in range(label, count, 2)]).repeat(each)
    stains = rng.uniform(40, 215, (count, 2, 2, 3))[who] if alike else 128 + 50 * (who % 2)
    stains = np.broadcast_to(stains.T, (3, 2, 2, len(who))).T.repeat(4, 1).repeat(4, 2)
    pixels = (stains + rng.normal(0, 15, stains.shape)).clip(0, 255).astype(np.uint8)
    paths = [
        f"{'ab'[slide % 2]}/{name.format(s=slide + 10, n=row % each, z=row % 2, row=row)}.png"
        for row, slide in enumerate(who)
    ]
    return paths, pixels, who


def write_folders(root, paths, pixels):
    for path, image in zip(paths, pixels, strict=True):
        write_image(root / path, image)
    return str(root)


@pytest.mark.parametrize(
    "name", ["T-{s}/{z}0X/T-{s}-{z}-{n}", "K{s}/{n}", "SOB_B-{s}AB-{z}-{n}", "{s}_{n}", "{n}.K{s}"]
)
def test_a_slide_in_a_folder_or_a_name_is_refused_with_a_pattern(tmp_path, name):
    paths, pixels, who = slides(name)
    source = write_folders(tmp_path, paths, pixels)
    assert_are_groups(load(source, keys_offered(load, source)), who[np.argsort(paths)])


@pytest.mark.parametrize("form", ["manifest", "parquet"])
def test_a_slide_shows_in_the_paths_of_a_table(tmp_path, form):
    paths, pixels, who = slides("K{s}_{n}")
    source = tmp_path / "train.parquet"
    if form == "parquet":
        write_parquet(source, pixels, who % 2, paths=paths)
    else:
        source = tmp_path / "list.csv"
        write_folders(tmp_path, paths, pixels)
        write_rows(source, [["path", "label"], *zip(paths, who % 2, strict=True)])
    assert_are_groups(load(str(source), keys_offered(load, str(source))), who)


def test_paths_that_spell_out_the_patient_need_no_key(tmp_path):
    paths, pixels, who = slides("patient{s}/study1/{n}", alike=False)
    found = load(write_folders(tmp_path, paths, pixels))
    assert_are_groups(found, who)
    assert not re.search(r"patient\d", " ".join(found.notes).replace(str(tmp_path), ""))


@pytest.mark.parametrize(
    "name", ["cat.{row}", "IMG_{row:04}", "n0144{s}_{row}", "202003{s}_12{n}", "{s}{n}", "c{s}/{n}"]
)
def test_ordinary_names_of_images_need_no_key(tmp_path, name):
    paths, pixels, _ = slides(name, alike=False)
    assert not load(write_folders(tmp_path, paths, pixels)).pool.is_grouped


def test_the_cache_follows_the_pattern_which_may_be_meant_for_the_name(tmp_path):
    paths, pixels, _ = slides("{s}_{n}", count=24, each=2)
    source = write_folders(tmp_path, paths, pixels)
    for pattern, count in ((r"^(\d+)_", 24), (r"/(\d+)_(\d)", 48)):
        assert len(set(load(source, {"data.group-pattern": pattern}).pool.groups)) == count


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.group-pattern": "(P"}, "group-pattern.*no regular expression"),
        ({"data.group-pattern": "^(P)"}, "neither a column of groups nor images with paths"),
        ({"data.group-pattern": "^(P00.)", "data.group-column": "wer"}, "line 52.*finds nothing"),
    ],
)
def test_a_pattern_that_cannot_be_used_says_why(tmp_path, keys, message):
    write_visits(tmp_path / "a.csv", "wer", IDS["before a visit"])
    with pytest.raises(InputError, match=message):
        load_any(str(tmp_path / "a.csv"), keys)


def test_a_real_site_goes_by_its_own_pattern_alone(tmp_path):
    who = write_visits(tmp_path / "a.csv", "patient", IDS["first part"])
    asked = make_experiment(read_tables(None, {"data.kind": "table", "data.group-pattern": "(.)"}))
    site = SiteSettings(name="east", data=str(tmp_path / "a.csv"))
    with pytest.raises(InputError, match="A site finds its groups itself"):
        site.adopt(asked)
    site = site.changed(reading='{"data.group-pattern": "^([0-9]+)_"}')
    assert_are_groups(build_site(site.adopt(asked), "east", None), who)


def test_a_person_is_found_by_their_date_of_birth(tmp_path):
    file = tmp_path / "a.csv"
    who = write_visits(file, "Date of birth", lambda person, _: f"{1940 + person}-03-14")
    assert_are_groups(load_any(str(file), keys_offered(load_any, str(file))), who)
