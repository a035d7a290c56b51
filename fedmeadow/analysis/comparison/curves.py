"""A comparison's curves: a chart for each setting, with a line for each method."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from fedmeadow.analysis.charts import LineChart, axis_of, line_chart
from fedmeadow.analysis.comparison.columns import Columns
from fedmeadow.analysis.comparison.entries import Entry, by_setting

_WITH_FINISH = "round (the last point is after the finish)"
_LONGEST_NAME = 80


def comparison_charts(
    columns: Columns, entries: Sequence[Entry], split: str
) -> dict[str, LineChart]:
    """Return the charts by the names of their files. A band spans the lowest and highest seed."""
    score = columns.followed
    basic = columns.presenter.basic
    factor, unit = axis_of(score)
    key = score.key if split == "test" else f"{split}_{score.key}"
    kinds = {"learning": (f"{split.capitalize()} {score.title}{unit}", key, factor, _WITH_FINISH)}
    personal = f"personal_{basic.key}"
    if any(record.curve(personal) for entry in entries for record in entry.records):
        factor, unit = axis_of(basic)
        kinds["personal"] = (f"Personal test {basic.title}{unit}", personal, factor, _WITH_FINISH)
    kinds["loss"] = ("Training loss", "train_loss", 1, "round")
    settings = by_setting(entries)
    charts = {}
    for kind, (title, key, factor, x_label) in kinds.items():
        for (setting, named), ending in zip(settings.items(), _endings(settings), strict=True):
            titled = f"{title} ({setting})" if setting else title
            charts[kind + ending] = _chart(named, titled, key, factor, x_label)
    return {name: chart for name, chart in charts.items() if chart}


def _endings(settings: Mapping[str, object]) -> list[str]:
    """Return what each setting adds to a file's name. LaTeX takes a dot for the file's type."""
    if len(settings) == 1:
        return [""]
    endings = ["-" + re.sub(r"[^a-z0-9]+", "-", setting.lower()) for setting in settings]
    if len(set(endings)) == len(endings) and max(map(len, endings)) <= _LONGEST_NAME:
        return endings
    return [f"-{number}" for number in range(1, len(settings) + 1)]


def _chart(
    named: Mapping[str, Entry], title: str, key: str, factor: float, x_label: str
) -> LineChart | None:
    means = {}
    ranges = {}
    for name, entry in named.items():
        by_round = entry.curves(key, factor).items()
        means[name] = {number: fmean(seeds) for number, seeds in by_round}
        ranges[name] = {number: (min(seeds), max(seeds)) for number, seeds in by_round}
    return line_chart(title, means, x_label, ranges=ranges)
