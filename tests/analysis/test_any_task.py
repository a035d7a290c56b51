"""A task without classes is presented by the base `Presenter`, with no code of its own."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedmeadow import api
from fedmeadow.analysis.charts import HEIGHT
from fedmeadow.analysis.comparison.columns import View
from fedmeadow.analysis.model_scores import score_tables
from fedmeadow.analysis.ranking import Contender, judge
from fedmeadow.analysis.reports.evaluation_report import evaluation_report, leave_out_report
from fedmeadow.analysis.reports.model_card import model_card
from fedmeadow.analysis.reports.record import Record
from fedmeadow.analysis.reports.run_report import learning_charts, run_report
from fedmeadow.cli import results
from fedmeadow.common.tasks import registry
from fedmeadow.common.tasks.presenting import Presenter
from fedmeadow.common.tasks.scoring import Score
from fedmeadow.common.tasks.summary import Details, ExternalScores, Summary
from fedmeadow.experiments.comparison.results import write_comparison
from fedmeadow.experiments.comparison.rows import Row

TASK = "made-up"
IN_UNITS = {"higher_is_better": False, "is_share": False, "highest": math.inf}
SCORES = (
    Score("r2", "R²", is_share=False, lowest=-math.inf),
    Score("rmse", "RMSE", **IN_UNITS),
    Score("mae", "MAE", **IN_UNITS),
)


@pytest.fixture(autouse=True)
def made_up_task(monkeypatch):
    task = SimpleNamespace(scores=SCORES, running=("r2", "rmse", "mae"), presenter_type=Presenter)
    monkeypatch.setitem(registry.TASKS, TASK, "")
    monkeypatch.setattr(registry, "task_type", lambda name: task)
    registry.presenter_of.cache_clear()
    yield
    registry.presenter_of.cache_clear()


def scores(r2, rmse=1234.56):
    values = {"r2": r2, "rmse": rmse, "mae": 0.00123456}
    intervals = {key: v and [v - abs(v) / 50, v + abs(v) / 50] for key, v in values.items()}
    undefined = {} if r2 else {"r2": "all targets are equal"}
    baseline = {"r2": 0.0, "rmse": 2000.0, "mae": 0.002}
    counts = {"tested": 300, "tested_groups": 300, "score": "r2", "baseline": baseline}
    return values | counts | {"intervals": intervals, "undefined": undefined}


def summary(r2=0.5, rmse=1234.56):
    north = scores(-0.25) | {"personal_r2": 0.1, "alone": scores(0.1), "gain": scores(-0.35)}
    model = {"architecture": "mlp", "width": 1, "parameters": 9, "file": "model.safetensors"}
    return Summary(
        **scores(r2, rmse),
        task=TASK,
        status="completed",
        method="fedavg",
        rounds=2,
        stages={"trained": 0.4, "glm": r2},
        validation=scores(r2, rmse),
        validation_r2=r2,
        personal=scores(0.6),
        personal_r2=0.6,
        clients=[
            {"name": "north", "samples": 9, **north},
            {"name": "south", "samples": 9, **scores(None)},
        ],
        fairness={"mean": -0.25, "std": 0.0, "min": -0.25},
        domains=[{"name": "east", "r2": 0.3}, {"name": "west", "r2": None}],
        models=[model | {"r2": r2}],
        columns=[{"name": "age", "effect": 0.0042, "raised_by": "higher"}],
    )


def record(ended):
    client = {"tested": 150, "stages": {"trained": -0.5, "glm": None}}
    costs = {"seconds": 1.0, "failed": 0, "bytes_up": 8, "bytes_down": 8, "train_loss": 1.0}
    rounds = [{"round": 1, "r2": -1.0, **costs}, {"round": 2, "r2": 0.4, **costs}]
    return Record(ended, Details(classes=[], clients=[client] * 2, confusion=[]), rounds, "")


def external(name=""):
    sites = [{"name": "oslo", **scores(0.2)}]
    more = {"format": 1, "model_sha256": "", "sites": sites, "curves": {}}
    return ExternalScores(**scores(-0.1), task=TASK, name=name, **more)


@pytest.mark.parametrize("r2", [0.5, -0.5, None])
def test_no_output_speaks_of_classes_or_of_percent(r2):
    run = record(summary(r2))
    texts = [
        run_report(run).partition("</style>")[2],
        model_card(run, "0", {"new": external()}),
        results.format_summary(run.summary.to_json()),
        results.format_evaluation(external().model_dump()),
        results.format_leaving_out([external("oslo").model_dump()]),
        evaluation_report(external()).partition("</style>")[2],
        leave_out_report([external("oslo")]).partition("</style>")[2],
    ]
    for text in texts:
        words = text.replace('class="', "").replace("95 %", "").lower()
        assert "r²" in words
        assert not [word for word in ("class", "accuracy", "%", "percent") if word in words]


def test_each_score_is_spelt_in_its_own_way():
    text = " ".join(results.format_summary(summary().to_json()).split())
    assert text.startswith("R², trained 0.400 R² after glm 0.500 on east 0.300 on west n/a")
    assert "north 300 -0.250 [-0.255, -0.245]" in text
    assert "R² on the test examples is 0.500 (95 % interval 0.490 to 0.510)" in text
    assert "its RMSE is 1235 (95 % interval 1210 to 1259), and its MAE is 0.001235" in text
    assert "Against training alone, by R²: loss at north." in text
    adapted = {"task": TASK, "score": "r2", "samples": 5, "r2": None, "rmse": 2.0, "mae": 1.0}
    adapted |= {"personal_r2": None, "personal_rmse": 1.5, "personal_mae": 0.5}
    printed = results.format_adaptation(adapted, Path("own"))
    assert "RMSE on this site's test split: 2.000 before, 1.500 after" in printed


def test_a_negative_score_is_drawn_below_zero():
    chart = learning_charts(record(summary()))["learning"]
    assert [label for _, label in chart.y_ticks] == ["-1", "-0.5", "0", "0.5"]
    assert (200, HEIGHT) in chart.lines[0].points


def test_the_lowest_error_wins():
    rows = [
        Contender(name, name, {}, [summary(0.5, rmse + seed) for seed in range(3)])
        for name, rmse in (("high", 1500), ("low", 1000))
    ]
    verdict = judge(rows, TASK, "rmse")
    assert verdict["winner"] == "low"
    assert verdict["conclusion"][0].startswith("low has the lowest validation RMSE, 1001.")
    assert "it leads high by 500.0, beyond" in verdict["conclusion"][1]


def test_a_score_no_better_than_the_baseline_gets_a_warning():
    presenter = registry.presenter_of(TASK)
    assert not list(presenter.warnings(summary(0.5), []))
    assert "R² is not clearly above" in next(presenter.warnings(summary(-0.1), []))


def test_a_comparison_has_the_tasks_columns(tmp_path, monkeypatch):
    monkeypatch.setattr("fedmeadow.experiments.comparison.results.code_digests", lambda _: {})
    experiment = SimpleNamespace(model=SimpleNamespace(limits=[]))
    row = Row("fedavg", {}, experiment, runs={0: (SimpleNamespace(record=record), summary())})
    events = []
    [line] = write_comparison(tmp_path, [row], events.append, real=False, view=View())
    assert (line["r2_mean"], line["validation_rmse_mean"]) == (0.5, 1234.56)
    printed = results.format_comparison([line], events[-1]["verdict"]).splitlines()
    assert printed[1].split()[:6] == ["fedavg", "1", "0.500", "0.500", "1235", "0.001235"]
    assert "accuracy" not in (tmp_path / "report.html").read_text()


def test_diagnose_refuses_a_task_that_it_cannot_measure(tmp_path):
    with pytest.raises(api.InputError, match="diagnose measures how the clients' classes differ"):
        api.diagnose(None, {"data.task": "multi-label"}, out=tmp_path, engine="inline")


def test_personal_models_that_score_alike_get_no_table_of_their_own():
    run = summary()
    for site in run.clients:
        site.personal = site.model_copy()
    run.clients[0].personal.update({"rmse": 1234.56 + 1e-12})
    assert "personal" not in [table.name for table in score_tables(run)]
    run.clients[0].personal.update({"rmse": 1300.0})
    assert "personal" in [table.name for table in score_tables(run)]
