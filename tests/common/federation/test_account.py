"""The account of the data is a short table, and what is stored of it holds no patient's value."""

import json

import numpy as np
from row_files import by_site, federation, patients, write_csv
from typer.testing import CliRunner

from fedmeadow.cli.main import app
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site_info import describe_site
from fedmeadow.common.federation.account import account_of
from fedmeadow.server.sites.agreement import agree
from fedmeadow.strategies.experiment import make_experiment


def admitted(count=150):
    return [
        {"patient_id": f"p{number}", "admitted": f"2024-03-{1 + number % 28:02}", **row}
        for number, row in enumerate(patients(count))
    ]


def test_it_has_a_row_for_each_column_and_a_date_is_no_caveat(tmp_path):
    rows = admitted()
    found = federation(write_csv(tmp_path / "rows.csv", rows))
    account = account_of(found)
    ages = np.array([int(row["age"]) for row in rows])
    cells = {column.name: column.cells[1:] for column in account.columns}
    values = f"{ages.min()} to {ages.max()}, mean {ages.mean():.4g}, SD {ages.std():.4g}"
    assert cells["age"] == ["number", "none", values]
    assert cells["dose"][1] == f"{100 * sum(not row['dose'] for row in rows) / 150:.1f} %"
    assert cells["ward"] == ["category", "none", "cardiac, general, surgery"]
    assert cells["admitted"][0] == "left out"
    assert not [text for text in found.notices.texts() if "admitted" in text]
    assert "patient_id" in account.facts["Read with"]
    assert account.facts["Groups"] == "each example is a group of its own"
    assert f" to {ages.max()}," not in account.shareable().text


def test_a_wide_table_is_cut_and_says_so(tmp_path):
    rng = np.random.default_rng(0)
    rows = [row | {f"gene{n}": f"{rng.normal():.3f}" for n in range(60)} for row in admitted(60)]
    lines = account_of(federation(write_csv(tmp_path / "rows.csv", rows))).text.splitlines()
    assert len(lines) < 45
    assert lines[-2].startswith("admitted")
    assert "64 columns are used" in lines[-1]


def test_a_server_shows_the_usual_spelling_and_no_extremes(tmp_path):
    folder = by_site(tmp_path / "sites", patients(300))
    east = folder / "east.csv"
    east.write_text(east.read_text().replace("age,", "AGE,", 1))
    experiment = make_experiment({"data": {"kind": "table"}})
    infos = {}
    for file in sorted(folder.iterdir()):
        keys = {"name": file.stem, "data": str(file), "state": str(tmp_path / file.stem)}
        infos[file.stem] = describe_site(SiteSettings.of(keys), experiment)[0]
    account = agree(infos, experiment).account
    assert account.facts["Examples"] == "240 training, 60 test"
    assert [column.name for column in account.columns] == ["age", "dose", "smoker", "ward"]
    assert account.columns[0].cells[3].startswith("mean ")


def test_a_run_says_each_caveat_once_and_a_comparison_gives_one_account(tmp_path):
    remarks = ("felt well and went home after a few days", "came back with a fever in the night")
    rows = [row | {"note": f"{remarks[n % 2]} ({n})"} for n, row in enumerate(patients())]
    options = ["--engine", "inline", "--set", "rounds=1", "--set", "data.kind=table", "--set"]
    options.append(f"data.source={write_csv(tmp_path / 'rows.csv', rows)}")
    result = CliRunner().invoke(app, ["run", *options, "--out", str(tmp_path / "run")])
    [caveat] = json.loads((tmp_path / "run" / "summary.json").read_text())["caveats"]
    assert result.output.count(caveat) == result.stdout.count(caveat) == 1
    assert [line.split()[0] for line in result.stdout.splitlines()[-3:]] == [
        "east",
        "north",
        "west",
    ]
    options += ["--methods", "fedavg,lda", "--out", str(tmp_path / "compared")]
    assert CliRunner().invoke(app, ["compare", *options]).stderr.count("Read with") == 1
