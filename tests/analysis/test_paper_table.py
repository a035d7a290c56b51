"""A comparison's table for a paper, its way to a target, and its figures."""

import shutil
import subprocess

import pytest

from fedmeadow.analysis.comparison.columns import Columns, View, way_to_target
from fedmeadow.analysis.comparison.curves import comparison_charts
from fedmeadow.analysis.comparison.entries import Entry
from fedmeadow.analysis.comparison.paper import score_table
from fedmeadow.analysis.latex import as_latex
from fedmeadow.analysis.pdf import render_pdf
from fedmeadow.analysis.reports.record import Record
from fedmeadow.analysis.table_files import as_markdown
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.summary import Summary

PRESENTER = presenter_of("single-label")
MB = 10**6


def record(curve, released, finish_bytes=0, **more_phases):
    """A run whose start sends 1 MB, and each of whose rounds sends 2 MB each way."""
    spent = {"start": (0, MB), "rounds": (2 * MB * len(curve),) * 2, "evaluation": (0, 50 * MB)}
    stages = {"trained": curve[-1]}
    if finish_bytes:
        spent["ccvr"] = (finish_bytes, 0)
        stages["ccvr"] = released
    rest = {"seconds": 1.0, "peak_memory_bytes": 1}
    phases = {
        name: {"bytes_up": up, "bytes_down": down} | rest
        for name, (up, down) in (spent | more_phases).items()
    }
    totals = {key: sum(phase[key] for phase in phases.values()) for key in phases["start"]}
    summary = Summary(
        status="completed",
        method="any",
        rounds=len(curve),
        accuracy=released,
        personal_accuracy=1 - released,
        groups={"few": released / 2},
        fairness={"mean": released, "std": released / 10, "min": released / 4},
        stages=stages,
        cost=totals | {"phases": phases},
    )
    lines = [
        {"round": number, "accuracy": score, "bytes_up": 2 * MB, "bytes_down": 2 * MB}
        for number, score in enumerate(curve, start=1)
    ]
    return Record(summary, None, lines, "")


def entries(columns, name="ccvr"):
    runs = {
        ("fedavg", 0.1): [record([0.2, 0.4], 0.4), record([0.3, 0.6], 0.6)],
        ("fedavg", 1): [record([0.5, 0.9], 0.9)] * 2,
        (name, 0.1): [record([0.2, 0.4], 0.7, 10 * MB)] * 2,
        (name, 1): [record([0.1, 0.2], 0.3, 10 * MB)] * 2,
    }
    return [
        Entry(method, method, {"partition.alpha": alpha}, {"seeds": 2} | columns.summarise(of), of)
        for (method, alpha), of in runs.items()
    ]


def cells(view):
    columns = Columns(PRESENTER, "accuracy", view)
    header, _, *rows = as_markdown(score_table(columns, entries(columns))).splitlines()[:4]
    split = [line.strip("| ").split(" | ") for line in (header, *rows)]
    return {heading: column for heading, *column in zip(*split, strict=True)}


@pytest.mark.parametrize(
    ("target", "way"),
    [(0.2, (1, 5 * MB)), (0.45, (2, 9 * MB)), (0.7, (4, 23 * MB)), (0.9, (None, None))],
)
def test_the_way_to_a_target_counts_the_start_and_the_finish(target, way):
    run = record([0.2, 0.5, 0.4], 0.8, finish_bytes=10 * MB)
    assert way_to_target(run, PRESENTER.basic, target) == way


def test_the_way_to_a_target_counts_the_trials_of_auto():
    run = record([0.5], 0.5, trials=(3 * MB, 4 * MB))
    assert way_to_target(run, PRESENTER.basic, 0.5) == (1, 12 * MB)


def test_methods_are_rows_settings_are_columns_and_the_best_is_bold():
    table = cells(View(target=0.5))
    assert table["Method"] == ["fedavg", "ccvr"]
    assert table["Accuracy, alpha=0.1"] == ["50.0 ± 14.1", "**70.0 ± 0.0**"]
    assert table["Personal, alpha=0.1"] == ["**50.0 ± 14.1**", "30.0 ± 0.0"]
    assert table["Few-shot classes, alpha=1"] == ["**45.0 ± 0.0**", "15.0 ± 0.0"]
    assert table["Worst client, alpha=1"] == ["**22.5 ± 0.0**", "7.5 ± 0.0"]
    assert table["MB up, alpha=1"] == ["**4.00**", "14.0"]
    assert table["MB down, alpha=1"] == ["55.0", "55.0"]
    assert table["Rounds to target, alpha=0.1"] == ["1 of 2 seeds", "**3.0**"]
    assert table["MB to target, alpha=1"] == ["**5.00**", "never"]
    assert not any(heading.startswith(("Seconds", "Peak")) for heading in table)


def test_columns_can_be_chosen_and_a_spread_is_best_where_it_is_least():
    table = cells(View(columns=["client_spread", "seconds"]))
    assert len(table) == 5
    assert table["Client spread, alpha=1"] == ["9.0 ± 0.0", "**3.0 ± 0.0**"]
    assert table["Seconds, alpha=1"] == ["**3.00**", "4.00"]


@pytest.mark.exhaustive
def test_each_setting_has_a_figure_in_which_names_stay_text():
    columns = Columns(PRESENTER, "accuracy", View())
    charts = comparison_charts(columns, entries(columns, r"$\nosuch{$"), "test")
    assert list(charts) == ["learning-alpha-0-1", "learning-alpha-1"]
    chart = charts["learning-alpha-1"]
    assert [len(line.points) for line in chart.lines] == [3, 3]
    first = render_pdf(chart)
    assert first.startswith(b"%PDF")
    assert b"Type3" not in first
    assert render_pdf(chart) == first


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_compiles_and_fits_the_page(tmp_path):
    columns = Columns(PRESENTER, "accuracy", View(target=0.5))
    table = as_latex(score_table(columns, entries(columns, r"a_%&#\b")), fits_page=True)
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{start}\n{table}\\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "Overfull" not in said
