"""Whole runs on a table, and what is then done with the model."""

import csv
import io
import json

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import CLASS_METHODS, assert_same, stop_after, weights
from row_files import by_site, patients, run, settings, without, write_csv
from sklearn.linear_model import LogisticRegression
from typer.testing import CliRunner

from fedmeadow import api
from fedmeadow.cli.main import app
from fedmeadow.common.errors import InputError

ROWS = patients(300)
DECLARED = [
    {"name": "age", "range": [20, 90]},
    {"name": "smoker", "range": [0, 1]},
    {"name": "ward", "categories": ["cardiac", "general", "surgery"]},
]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rows = [row | {"dose": row["dose"] or "-1"} for row in ROWS]
    return write_csv(tmp_path_factory.mktemp("table") / "rows.csv", rows)


@pytest.fixture(scope="module")
def trained(table):
    run(table, table.parent / "run", {"data.missing": [-1], "rounds": 8})
    return table.parent / "run"


def chances(model, file, **keywords):
    return [row["p_ill"] for row in api.predict(model, file, probabilities=True, **keywords)]


def test_a_file_with_labels_and_sites_needs_no_other_key(tmp_path):
    summary = run(write_csv(tmp_path / "rows.csv", ROWS), tmp_path / "run")
    assert (summary["caveats"], summary["auroc"] > 0.85) == ([], True)
    assert "rows.csv: a table" in summary["notes"][0]


def test_the_built_in_table(tmp_path):
    changes = {"data.source": "breast-cancer", "rounds": 5}
    assert api.run(None, changes, out=tmp_path, engine="inline")["auroc"] > 0.95


def test_linear_is_logistic_regression_and_its_effects_are_its_weights(tmp_path):
    rows = [row | {"split": "train"} for row in ROWS] + [
        row | {"split": "test"} for row in patients(30, 1)
    ]
    file = write_csv(tmp_path / "rows.csv", without(rows, "dose", "ward"))
    steps = {"train.batch-size": 300, "train.lr": 2.0, "train.weight-decay": 0.0, "rounds": 40}
    summary = run(
        file,
        tmp_path / "run",
        steps | {"method": "fedavg", "model.name": "linear", "train.schedule": "constant"},
    )
    inputs = np.array([[int(row["age"]), row["smoker"] == "yes"] for row in ROWS], float)
    pooled = LogisticRegression(C=1e9).fit(inputs, [row["label"] == "ill" for row in ROWS])
    expected = pooled.predict_proba(inputs)[:, 1]
    np.testing.assert_allclose(chances(tmp_path / "run", file)[:300], expected, atol=0.01)
    effects = [one["effect"] for one in summary["columns"]]
    np.testing.assert_allclose(effects, pooled.coef_[0] * inputs.std(0), rtol=0.08)
    raising = {"ill": ["higher", "yes"], "well": ["lower", "no"]}[summary["positive"]]
    assert [one["raised_by"] for one in summary["columns"]] == raising


def test_the_report_lists_the_columns_as_text(tmp_path):
    rows = [{"<b>age": row["age"]} | row for row in ROWS]
    run(write_csv(tmp_path / "rows.csv", without(rows, "age")), tmp_path / "run", {"rounds": 2})
    page = (tmp_path / "run" / "report.html").read_text()
    assert "&lt;b&gt;age" in page.partition("Which columns matter")[2]
    assert "<b>age" not in page


def test_predict_matches_columns_by_name_and_knows_what_stood_for_missing(table, trained, tmp_path):
    turned = [{key.upper(): row[key] for key in reversed(row)} for row in without(ROWS, "label")]
    assert chances(trained, write_csv(tmp_path / "new.csv", turned, ";")) == chances(trained, table)
    with pytest.raises(InputError, match="has no column 'ward'"):
        api.predict(trained, write_csv(tmp_path / "less.csv", without(ROWS, "ward")))
    printed = CliRunner().invoke(app, ["predict", str(trained), str(table)]).stdout
    answers = list(csv.DictReader(io.StringIO(printed)))
    assert [int(one["line"]) for one in answers] == list(range(2, 302))
    right = np.mean([one["label"] == row["label"] for one, row in zip(answers, ROWS, strict=True)])
    assert api.evaluate(trained, table, {"data.strict": False})["accuracy"] == pytest.approx(right)


def test_new_rows_in_another_unit_are_refused(trained, tmp_path):
    months = [row | {"age": 12 * int(row["age"])} for row in patients(60, 1)]
    with pytest.raises(InputError, match="the column 'age' is"):
        api.evaluate(trained, write_csv(tmp_path / "new.csv", months))


def test_onnx_takes_the_columns_as_they_are(trained, tmp_path):
    rows = [*ROWS[:20], ROWS[0] | {"ward": "unheard of"}, ROWS[0] | {"ward": "SURGERY"}]
    api.export(trained, tmp_path / "model.onnx")
    cells = {key: np.float32([row[key] or "nan" for row in rows]) for key in ("age", "dose")}
    cells["smoker"] = np.float32([row["smoker"] == "yes" for row in rows])
    cells["ward"] = np.array([row["ward"] for row in rows], object)
    [found] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probabilities"], cells)
    expected = chances(trained, write_csv(tmp_path / "new.csv", rows))
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-5)


def test_a_late_site_adapts_the_model(trained, tmp_path):
    late = write_csv(tmp_path / "late.csv", without(patients(60, 1), "site"))
    api.adapt(trained, late, to=tmp_path / "own.safetensors")
    assert len(chances(tmp_path / "own.safetensors", late)) == 60


def test_a_run_resumes_to_the_same_model_and_only_on_the_same_rows(table, trained, tmp_path):
    file, changes = tmp_path / "rows.csv", {"data.missing": [-1], "rounds": 8}
    file.write_text(table.read_text())
    with pytest.raises(KeyboardInterrupt):
        run(file, tmp_path / "run", changes, report=stop_after(3))
    file.write_text(table.read_text().replace("cardiac", "general", 1))
    with pytest.raises(InputError, match="in its rows or labels"):
        api.run(out=tmp_path / "run", resume=True, engine="inline")
    file.write_text(table.read_text())
    api.run(out=tmp_path / "run", resume=True, engine="inline")
    assert_same(weights(tmp_path / "run"), weights(trained))


def test_a_caveat_comes_before_round_1_and_stays_in_the_summary(tmp_path):
    events, rows = [], [row | {"outcome": row["label"][0]} for row in ROWS]
    file = write_csv(tmp_path / "rows.csv", rows)
    lenient = {"rounds": 1, "data.strict": False}
    [caveat] = run(file, tmp_path / "run", lenient, report=events.append)["caveats"]
    assert "'outcome' alone tells the label" in caveat
    order = [one.get("text", one["event"]) for one in events]
    assert order.index(caveat) < order.index("round")


QUICKLY = {"fedloge.steps": 20, "fedetf.cycles": 1}
OFTEN = ("scaffold", "ccvr", "fedloge", "fedfd", "fedmd")


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(m, marks=[] if m in OFTEN else [pytest.mark.exhaustive])
        for m in CLASS_METHODS
        if m not in ("alignment", "virtual-images")
    ],
)
@pytest.mark.sampled
def test_a_method_learns_a_table(method, table, tmp_path):
    proxy = write_csv(tmp_path / "proxy.csv", without(patients(64, 1), "label", "site"))
    changes = QUICKLY | {
        "method": method,
        "rounds": 10,
        "distill.proxy": str(proxy),
        "ccvr.samples": 500,
    }
    if method in ("heterofl", "fedrolex", "fedfd"):
        changes["model.widths"] = [1.0, 0.5]
    summary = run(table, tmp_path / "run", changes)
    assert (summary["auroc"] or summary["personal"]["auroc"]) > 0.75


def test_diagnose_and_compare(table, tmp_path):
    asked = settings(table, {"rounds": 2})
    assert api.diagnose(None, asked, out=tmp_path / "why", engine="inline")["recommended"]
    api.compare(
        None, asked, methods=["fedavg", "lda"], seeds=1, out=tmp_path / "c", engine="inline"
    )
    assert "winner" in json.loads((tmp_path / "c" / "comparison.json").read_text())


def own_model(num_classes, in_channels):
    return torch.nn.Sequential(
        torch.nn.Linear(in_channels, 8), torch.nn.Tanh(), torch.nn.Linear(8, num_classes)
    )


def test_a_factory_gets_the_number_of_inputs(table, tmp_path):
    run(table, tmp_path, {"model.name": f"{__name__}:own_model", "rounds": 1})
    assert weights(tmp_path)["backbone.0.weight"].shape == (8, 7)  # a dose of -1 is missing


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.name": "resnet18"}, "does not take a table"),
        ({"data.augment": "crop"}, "data.augment is for images"),
        ({"model.tune": "lora"}, "adapts a transformer"),
        ({"method": "feddf", "distill.proxy": "generator"}, "the generator makes only images"),
        ({"method": "moon", "model.name": "linear"}, "has no backbone"),
        ({"method": "alignment"}, "convolution"),
        ({"privacy.secure": True}, r"categories in data\.columns"),
        ({"privacy.epsilon": 4.0}, r"categories in data\.columns"),
        ({"data.columns": [{"name": "label", "categories": ["ill"]}]}, "holds the label"),
    ],
)
def test_what_has_no_meaning_is_refused_before_training(changes, message, table, tmp_path):
    with pytest.raises(InputError, match=message):
        run(table, tmp_path / "run", changes)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_secure_sums_take_declared_columns(tmp_path):
    sites, changes = (
        by_site(tmp_path / "sites", ROWS),
        {"data.columns": DECLARED, "data.only-listed": True, "rounds": 2, "method": "fedavg"},
    )
    plain = run(sites, tmp_path / "plain", changes)
    assert "These columns are not in data.columns, and so not used: dose." in plain["notes"]
    run(sites, tmp_path / "secure", changes | {"privacy.secure": True})
    for name, array in weights(tmp_path / "plain").items():
        np.testing.assert_allclose(weights(tmp_path / "secure")[name], array, atol=1e-4)


@pytest.mark.parametrize(
    ("column", "fault"),
    [
        ({"name": "age", "range": [0, 1]}, "'age' are outside its range"),
        ({"name": "ward", "categories": ["cardiac", "general"]}, "'ward' are none of its"),
    ],
)
def test_a_declaration_that_would_misread_a_column_is_refused(column, fault, table, tmp_path):
    changes = {"data.columns": [column], "rounds": 1}
    with pytest.raises(InputError, match=fault):
        run(table, tmp_path, changes)
    [caveat] = run(table, tmp_path, changes | {"data.strict": False})["caveats"]
    assert fault in caveat


def test_one_site_in_another_unit_is_refused_by_name(tmp_path):
    months = [row | {"age": 12 * int(row["age"])} if row["site"] == "west" else row for row in ROWS]
    file = write_csv(tmp_path / "rows.csv", months)
    with pytest.raises(InputError, match="At west: Many values of the column 'age'"):
        run(file, tmp_path / "run", {"data.columns": DECLARED, "data.only-listed": True})


def test_a_privacy_budget_takes_declared_columns_and_the_model_holds_nothing_else(table, tmp_path):
    declared = {"data.columns": DECLARED, "data.classes": ["ill", "well"]}
    summary = run(table, tmp_path, declared | {"privacy.epsilon": 8.0, "rounds": 3})
    assert (summary["method"], 0 < summary["privacy"]["epsilon"] <= 8) == ("fedavg", True)
    age, _, ward = api.load_model(tmp_path).spec.inputs.columns
    assert (age.mean, age.scale, ward.shares) == (55, 17.5, ())


def test_no_class_mean_of_a_few_rows_is_sent(tmp_path):
    rows = [row | {"label": "rare"} if n < 4 else row for n, row in enumerate(ROWS)]
    file = write_csv(tmp_path / "rows.csv", rows)
    caveats = run(file, tmp_path / "run", {"rounds": 1})["caveats"]
    assert "rare" in " ".join(caveats)
    asked = {"rounds": 1, "lda.secure": False, "lda.min-count": 1}
    assert run(file, tmp_path / "asked", asked)["caveats"] == []
