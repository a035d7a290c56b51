"""The sweep of the two-layer CNN over misaligned filters, heterogeneity and local steps."""

import json
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from fedmeadow.analysis.charts import LineChart, line_chart
from fedmeadow.analysis.page import REPORT_FILE, Gallery, Section, render_page
from fedmeadow.analysis.reports.findings import SHARE
from fedmeadow.common.config.settings import validate
from fedmeadow.common.errors import InputError
from fedmeadow.common.storage import Format, check_empty, write_text
from fedmeadow.common.tasks.figures import Cell, Figure, Table, decimal_cell
from fedmeadow.common.tasks.summary import mean_of
from fedmeadow.common.text import percent
from fedmeadow.experiments.runner import Runner
from fedmeadow.experiments.two_layer import Network, Setting
from fedmeadow.server.job import choose_folder

_FORMAT = Format("study", 1)
_KINDS = ("aligned", "misaligned")
Row = dict[str, Any]


def measure(setting: Setting, draws: int) -> Row:
    """Return one setting's means over `draws`, each trained until its loss reaches the target."""
    firsts = []
    lasts = []
    rounds = []
    errors = []
    losses = []
    for seed in range(draws):
        network = Network.draw(setting, seed)
        number = 1
        network.round()
        firsts.append(_coefficients(network))
        while network.loss() > setting.target_loss and number < setting.most_rounds:
            network.round()
            number += 1
        lasts.append(_coefficients(network))
        rounds.append(number)
        errors.append(network.test_error(seed))
        losses.append(network.loss())
    return {
        "misaligned": setting.misaligned,
        "balance": setting.minority / setting.examples,
        "steps": setting.steps,
        "rounds": fmean(rounds),
        "loss": fmean(losses),
        "unfinished": sum(loss > setting.target_loss for loss in losses),
        "error": fmean(errors),
        "errors": errors,
        "first": _means(firsts),
        "last": _means(lasts),
    }


def run_study(
    runner: Runner, overrides: Mapping[str, Any], draws: int, folder: Path | None
) -> list[Row]:
    """Do what `api.study` describes."""
    out = choose_folder(folder)
    base = validate(Setting, dict(overrides))
    if draws < 1:
        raise InputError(f"draws = {draws}: it must be at least 1.")
    check_empty(out, "A study")
    sweep: dict[str, list[float]] = {
        "misaligned": sorted({0, base.filters // 2, base.filters}),
        "balance": [tenths / 10 for tenths in range(6)],
        "steps": [1, 10, 100],
    }
    sweep |= {key: [getattr(base, key)] for key in sweep.keys() & overrides.keys()}
    rows = []
    for values in product(*sweep.values()):
        rows.append(measure(base.changed(**dict(zip(sweep, values, strict=True))), draws))
        runner.note(describe(rows[-1]))
    for text in _unfinished(rows):
        runner.note(text)
    stored = {"format": _FORMAT.version, "setting": base.model_dump(exclude=set(sweep))}
    write_text(out / "study.json", json.dumps(stored | {"rows": rows}, indent=2))
    write_text(out / REPORT_FILE, _report(rows, draws))
    runner.note(f"Wrote {out / REPORT_FILE}, and study.json beside it.")
    return rows


def describe(row: Row) -> str:
    """Return a setting and its test error in one line."""
    return (
        f"{row['misaligned']} misaligned, h = {row['balance']:g}, {row['steps']} local steps: "
        f"test error {percent(row['error'])}"
    )


def _unfinished(rows: list[Row]) -> list[str]:
    count = sum(row["unfinished"] for row in rows)
    text = f"{count} draws stopped at most-rounds above the target loss, so they compare unequally."
    return [text] if count else []


def _coefficients(network: Network) -> dict[str, dict[str, float | None]]:
    count = network.setting.misaligned
    memorised = network.memorised
    found = {}
    for kind, filters in zip(_KINDS, (slice(count, None), slice(count)), strict=True):
        pairs = list(zip(network.gamma[:, filters].flat, memorised[:, filters].flat, strict=True))
        found[kind] = {
            "signal": mean_of(signal for signal, _ in pairs),
            "noise": mean_of(noise for _, noise in pairs),
            "ratio": mean_of(signal / noise for signal, noise in pairs if noise),
        }
    return found


def _means(draws: list[dict[str, dict[str, float | None]]]) -> dict[str, dict[str, float | None]]:
    return {
        kind: {key: mean_of(draw[kind][key] for draw in draws) for key in draws[0][kind]}
        for kind in _KINDS
    }


def _report(rows: list[Row], draws: int) -> str:
    counts = sorted({row["misaligned"] for row in rows})
    balances = sorted({row["balance"] for row in rows})
    steps = sorted({row["steps"] for row in rows})

    def among(**wanted: float) -> list[Row]:
        return [row for row in rows if all(row[key] == value for key, value in wanted.items())]

    def errors(tau: int) -> LineChart | None:
        series = {
            f"{count} misaligned": [
                (row["balance"], 100 * row["error"]) for row in among(steps=tau, misaligned=count)
            ]
            for count in counts
        }
        return line_chart(f"Test error, %. Local steps: {tau}", series, "h")

    def learning(key: str) -> LineChart | None:
        series = {
            f"{kind}, h = {h:g}": [
                (row["steps"], row["first"][kind][key])
                for row in among(balance=h, misaligned=counts[len(counts) // 2])
                if row["first"][kind][key] is not None
            ]
            for h, kind in product((balances[0], balances[-1]), _KINDS)
        }
        return line_chart(key.capitalize(), series, "local steps")

    sections: list[Section] = [
        Gallery(
            "Test error at equal training loss",
            list(map(errors, steps)),
            "h = 0.5 is IID, and h = 0 gives each client one class.",
        ),
        Gallery(
            "Signal learning and noise memorisation in the first round",
            [learning("signal"), learning("noise")],
            "Means over the filters of each kind. Under skew, a misaligned filter stops learning "
            "the signal after a few steps, while it goes on memorising noise.",
        ),
        _table(rows),
    ]
    ranked = sorted(rows, key=lambda row: row["error"])
    conclusion = [f"Worst: {describe(ranked[-1])}.", f"Best: {describe(ranked[0])}."]
    conclusion += _unfinished(rows)
    subtitle = f"{len(rows)} settings, {draws} draws each"
    return render_page("The two-layer study", subtitle, conclusion, sections, alarm=False)


def _table(rows: list[Row]) -> Table:
    lines = []
    for row in rows:
        line: list[Cell] = [row["misaligned"], f"{row['balance']:g}", row["steps"]]
        line += [f"{row['rounds']:.1f}", f"{row['loss']:.3f}"]
        errors = (row["error"], min(row["errors"]), max(row["errors"]))
        line += [Figure(SHARE, error) for error in errors]
        line += [decimal_cell(row["last"][kind]["ratio"]) for kind in _KINDS]
        lines.append(line)
    columns = ["Misaligned", "h", "Steps", "Rounds", "Loss", "Test error, %", "Lowest", "Highest"]
    columns += ["Signal over noise, aligned", "Misaligned"]
    return Table("Every setting", columns, lines, has_bars=True)
