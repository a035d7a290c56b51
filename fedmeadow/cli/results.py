"""Results, as they are printed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedmeadow.analysis.advice import NO_PROBLEM
from fedmeadow.analysis.run_report import model_title
from fedmeadow.common.text import escape_controls, percent, spell


def format_summary(summary: Mapping[str, Any]) -> str:
    rows = {
        "accuracy, trained" if stage == "trained" else f"accuracy after {stage}": accuracy
        for stage, accuracy in summary["stages"].items()
    }
    if summary["groups"]["few"] is not None:  # without a tail, the groups say nothing
        rows |= {f"  {name}-shot classes": score for name, score in summary["groups"].items()}
    rows |= {f"  on {domain['name']}": domain["accuracy"] for domain in summary["domains"]}
    rows |= {model_title(model): model["accuracy"] for model in summary["models"][1:]}
    if fairness := summary["fairness"]:
        rows |= {"worst client": fairness["min"], "spread over clients": fairness["std"]}
    rows["personal accuracy"] = summary["personal_accuracy"]
    if summary["validation_accuracy"] is not None:
        rows["validation accuracy"] = summary["validation_accuracy"]
    table = _align([[label, percent(score)] for label, score in rows.items()])
    return "\n".join([*_caveats(summary), table])


def format_comparison(table: Sequence[Mapping[str, Any]]) -> str:
    """Percentages as mean ± standard deviation. Columns with nothing to say are left out."""
    columns: dict[str, list[str]] = {}
    tailed = any(line["few_mean"] is not None for line in table)
    for key in table[0]:
        if key in ("many_mean", "medium_mean") and not tailed:
            continue
        if key.endswith("_mean"):
            name = key.removesuffix("_mean")
            cells = [_spread(line[key], line[f"{name}_std"]) for line in table]
            if set(cells) != {"n/a"}:
                columns[name.replace("_", " ")] = cells
        elif not key.endswith("_std") and (key != "failed" or any(line[key] for line in table)):
            columns[key] = ["" if line[key] is None else spell(line[key]) for line in table]
    return _align([list(columns), *zip(*columns.values(), strict=True)])


def format_diagnosis(diagnosis: Mapping[str, Any]) -> str:
    problems = diagnosis["problems"] or [NO_PROBLEM]
    reasons = (f"  {reason}" for reason in diagnosis["reasons"])
    lines = [*problems, f"Recommended: {diagnosis['recommended']}", *reasons]
    return "\n".join([*_caveats(diagnosis), *map(escape_controls, lines)])


def format_ranking(rows: Sequence[Mapping[str, Any]]) -> str:
    lines = [
        [row["candidate"], row["architecture"], str(row["rank"]), f"{row['movement']:.4f}"]
        + [percent(row[key]) for key in ("misaligned", "validation_accuracy")]
        for row in rows
    ]
    return _align(
        [["candidate", "architecture", "rank", "moved", "misaligned", "validation"], *lines]
    )


def format_study(rows: Sequence[Mapping[str, Any]]) -> str:
    lines = [
        [f"{row[key]:g}" for key in ("misaligned", "balance", "steps")]
        + [f"{error:.4f}" for error in (row["error"], min(row["errors"]), max(row["errors"]))]
        for row in rows
    ]
    return _align([["misaligned", "h", "steps", "test error", "lowest", "highest"], *lines])


def format_adaptation(result: Mapping[str, Any], to: Path) -> str:
    text = f"Adapted to {result['samples']:,} examples: {escape_controls(str(to))}"
    if result["accuracy"] is None:
        return text
    before, after = percent(result["accuracy"]), percent(result["personal_accuracy"])
    return f"{text}\nAccuracy on this site's test split: {before} before, {after} after"


def _caveats(result: Mapping[str, Any]) -> list[str]:
    return [f"Caveat: {escape_controls(text)}" for text in result.get("caveats", ())]


def _spread(mean: float | None, deviation: float | None) -> str:
    if mean is None:
        return "n/a"
    return f"{100 * mean:.1f}" + ("" if deviation is None else f" ± {100 * deviation:.1f}")


def _align(lines: Sequence[Sequence[str]]) -> str:
    """The first column to the left, the others to the right."""
    lines = [list(map(escape_controls, line)) for line in lines]  # before they are measured
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, others)]) for label, *cells in lines
    )
