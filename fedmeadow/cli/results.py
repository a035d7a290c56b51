"""Results, as they are printed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedmeadow.analysis.advice import NO_PROBLEM
from fedmeadow.analysis.privacy_words import describe_privacy
from fedmeadow.analysis.reports.evaluation_report import leave_out_conclusion, leave_out_table
from fedmeadow.analysis.reports.run_report import model_title
from fedmeadow.analysis.score_tables import score_tables
from fedmeadow.analysis.tables import Table
from fedmeadow.analysis.verdict import gains, has_own_tests, headline
from fedmeadow.common.tasks.classification.lead import TITLES
from fedmeadow.common.text import escape_controls, percent, spell

_IF_UNEQUAL = (
    *("balanced_accuracy", "auroc", "sensitivity", "specificity", "accuracy", "few"),
    *("personal_balanced", "personal", "worst_domain"),
)


def format_summary(summary: Mapping[str, Any]) -> str:
    """Where the classes are unequal, plain accuracy stands back."""
    unequal = summary.get("score") not in (None, "accuracy")
    title = TITLES["balanced_accuracy" if unequal else "accuracy"]
    stages = "balanced_stages" if unequal else "stages"
    rows = {
        f"{title}, trained" if stage == "trained" else f"{title} after {stage}": score
        for stage, score in summary[stages].items()
    }
    if summary["groups"]["few"] is not None:  # without a tail, the groups say nothing
        rows |= {f"  {name}-shot classes": score for name, score in summary["groups"].items()}
    plain = "accuracy " * unequal
    rows |= {f"  {plain}on {domain['name']}": domain["accuracy"] for domain in summary["domains"]}
    rows |= {plain + model_title(model): model["accuracy"] for model in summary["models"][1:]}
    if unequal:
        for key in ("personal", "validation"):
            rows |= {f"{key} {title}": summary[key]["balanced_accuracy"]} if summary[key] else {}
    else:
        fairness = summary["fairness"]
        if fairness:
            rows |= {"worst client": fairness["min"], "spread over clients": fairness["std"]}
        rows |= _personal_rows(summary)
        if summary["validation_accuracy"] is not None:
            rows["validation accuracy"] = summary["validation_accuracy"]
    table = _align([[label, percent(score)] for label, score in rows.items()])
    said = (
        [*headline(summary), *gains(summary, summary["clients"])] if "baseline" in summary else []
    )
    said += describe_privacy(summary)
    return "\n".join([*_caveats(summary), table, *map(escape_controls, said), *_warnings(summary)])


def _personal_rows(summary: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the personal accuracy, after the global one if that must be averaged anew."""
    if has_own_tests(summary):
        return {"personal accuracy": summary["personal"]["accuracy"]}
    rows = {}
    if summary["accuracy"] is not None and summary["fairness"]:
        rows["accuracy, mean over clients"] = summary["fairness"]["mean"]
    return rows | {"personal accuracy, mean over clients": summary["personal_accuracy"]}


def format_evaluation(result: Mapping[str, Any]) -> str:
    tables = [_table(one) for one in score_tables(result, result["sites"])]
    said = "\n".join([*map(escape_controls, headline(result)), *_warnings(result)])
    return "\n\n".join([*_caveats(result), *tables, said])


def format_leaving_out(results: Sequence[Mapping[str, Any]]) -> str:
    said = map(escape_controls, leave_out_conclusion(results))
    return "\n".join([_table(leave_out_table(results)), "", *said])


def format_comparison(table: Sequence[Mapping[str, Any]], verdict: Mapping[str, Any]) -> str:
    """Percentages as mean ± standard deviation. Columns with nothing to say are left out."""
    columns = {
        key: ["" if line[key] is None else spell(line[key]) for line in table]
        for key in table[0]
        if not key.endswith(("_mean", "_std")) and (key != "failed" or any(t[key] for t in table))
    }
    names = [key.removesuffix("_mean") for key in table[0] if key.endswith("_mean")]
    score = verdict["score"]
    if score == "accuracy":
        names = names[: names.index("balanced_accuracy")]
    else:
        ranked = "validation_balanced" if score == "balanced_accuracy" else f"validation_{score}"
        names = [ranked, score, *_IF_UNEQUAL]
    tailed = any(line["few_mean"] is not None for line in table)
    for name in names:
        cells = [_spread(line[f"{name}_mean"], line[f"{name}_std"]) for line in table]
        if set(cells) != {"n/a"} and (tailed or name not in ("many", "medium")):
            columns[name.replace("_", " ")] = cells
    aligned = _align([list(columns), *zip(*columns.values(), strict=True)])
    return "\n".join([aligned, *map(escape_controls, verdict["conclusion"])])


def format_diagnosis(diagnosis: Mapping[str, Any]) -> str:
    problems = diagnosis["problems"] or [NO_PROBLEM]
    from fedmeadow.analysis.reports.diagnosis import probe_in_words  # loads PyTorch

    reasons = (f"  {reason}" for reason in diagnosis["reasons"])
    lines = [
        *problems,
        *probe_in_words(diagnosis["probe"]),
        f"Recommended: {diagnosis['recommended']}",
        *reasons,
    ]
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
    before = percent(result["accuracy"])
    after = percent(result["personal_accuracy"])
    lines = [text, f"Accuracy on this site's test split: {before} before, {after} after"]
    if result["score"] != "accuracy":
        before, after = (percent(result[f"{k}balanced_accuracy"]) for k in ("", "personal_"))
        lines.insert(
            1, f"Balanced accuracy on this site's test split: {before} before, {after} after"
        )
    return "\n".join(lines)


def _caveats(result: Mapping[str, Any]) -> list[str]:
    return [f"Caveat: {escape_controls(text)}" for text in result.get("caveats", ())]


def _warnings(result: Mapping[str, Any]) -> list[str]:
    return [f"Warning: {escape_controls(text)}" for text in result.get("warnings", ())]


def _table(table: Table) -> str:
    undefined = (f"n/a for {escape_controls(reason)}" for reason in table.reasons[:20])
    return "\n".join([_align(table.lines()), *undefined])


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
