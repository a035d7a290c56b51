"""`check` tries a site's file against an experiment, and refuses what `join` would."""

import pytest
from row_files import patients, without, write_csv
from typer.testing import CliRunner

from fedmeadow.cli.main import app

ROWS = without(patients(), "site")
PRIVATE = """
[privacy]
secure = true
[data]
columns = [{ name = "age", range = [18, 100] }, { name = "smoker", range = [0, 1] }]
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def run(rows, experiment, *words, reading=""):
        (tmp_path / "study.toml").write_text(experiment)
        (tmp_path / "site.toml").write_text(reading)
        files = ["--experiment", tmp_path / "study.toml", "--reading", tmp_path / "site.toml"]
        command = ["check", "--data", write_csv(tmp_path / "own.csv", rows), *files, *words]
        return CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)

    return run


def test_a_file_that_fits_passes_and_leaves_no_state(check, tmp_path):
    result = check(ROWS, PRIVATE)
    assert (result.exit_code, "age" in result.stdout) == (0, True)
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("rows", "experiment", "refusal"),
    [
        ([row | {"age": int(row["age"]) * 12} for row in ROWS], PRIVATE, "outside its range"),
        (without(ROWS, "age"), PRIVATE, "no column 'age'"),
        (ROWS, '[data]\nkind = "table"\nlabel-column = "label"', "names itself"),
        (ROWS, '[data]\nkind = "table"\nclasses = ["ill", "dead"]', "'well'"),
        (ROWS, "rounds = 2", "The experiment is for images"),
    ],
)
def test_what_a_run_would_refuse_is_refused(check, rows, experiment, refusal):
    result = check(rows, experiment)
    assert (result.exit_code, refusal in result.stderr) == (2, True)


def test_a_site_keeps_its_own_keys_in_a_file(check):
    rows = [row | {"dx": row["label"]} for row in ROWS]
    reading = '[data]\nlabel-column = "dx"\ndrop-columns = ["label"]'
    assert check(rows, '[data]\nsource = "elsewhere.csv"', reading=reading).exit_code == 0
    assert "only keys of [data]" in check(rows, PRIVATE, reading="rounds = 3").stderr
