"""Which row of a comparison wins: within one setting, and only beyond the noise."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

from fedmeadow.analysis.record import Record
from fedmeadow.analysis.tables import Figure
from fedmeadow.analysis.tuning import is_tuning_key, tuned_keys
from fedmeadow.analysis.verdict import is_multi_label, whose_scores
from fedmeadow.common.tasks.classification.lead import TITLES, baseline, lead_score
from fedmeadow.common.tasks.scoring import NORMAL, student
from fedmeadow.common.text import some, spell

RANKABLE = ("accuracy", "balanced_accuracy", "auroc", "auprc")


@dataclass(frozen=True)
class Contender:
    label: str
    method: str
    varied: Mapping[str, Any]
    records: Sequence[Record]

    @property
    def setting(self) -> dict[str, Any]:
        return {key: self.varied[key] for key in sorted(self.varied) if not is_tuning_key(key)}

    def missed(self, split: str) -> set[str]:
        """Return the classes of which some seed finds no example in that split."""
        if is_multi_label(self.records[0].summary):  # its thresholds are still to be set
            return set()
        if split == "test":
            classes = [entry for record in self.records for entry in record.summary["classes"]]
            return {entry["name"] for entry in classes if entry["accuracy"] == 0}
        # Runs up to 0.2 have no validation scores by class.
        validated = [record.summary.get("validation") or {} for record in self.records]
        classes = [entry for scores in validated for entry in scores.get("classes", ())]
        return {entry["name"] for entry in classes if entry["sensitivity"] == 0}


@dataclass(frozen=True)
class _Standing:
    row: Contender
    values: list[float]  # by seed
    sampling: float  # the variance that comes from the examples being these and not others
    missed: set[str]  # the classes of which it finds none, in the split that ranks it

    @property
    def mean(self) -> float:
        return fmean(self.values)

    def beats(self, other: "_Standing") -> bool:
        """Welch's test on the seeds, with the noise of the examples added."""
        if min(len(self.values), len(other.values)) < 2:
            return False
        seeds = [(variance(one.values) / len(one.values), len(one.values)) for one in (self, other)]
        noise = self.sampling + other.sampling + sum(own for own, _ in seeds)
        doubt = sum(own**2 / (count - 1) for own, count in seeds)
        reach = float(student(min(noise**2 / doubt, 1e6))) if doubt else NORMAL
        return self.mean - other.mean > reach * math.sqrt(noise)


def judge(rows: Sequence[Contender], score: str | None) -> dict[str, Any]:
    """The content of comparison.json. `score` overrides the one that fits the data."""
    records = [record for row in rows for record in row.records]
    scored = [record for record in records if record.summary["accuracy"] is not None]
    validated = bool(scored) and all(r.summary["validation_accuracy"] is not None for r in scored)
    split = "validation" if validated else "test"
    leads = {lead_score(_counts(record, own)) for record in records for own in {"test", split}}
    unequal = "balanced_accuracy" in leads
    several = any(is_multi_label(record.summary) for record in scored)
    key = score or ("auroc" if several else "balanced_accuracy" if unequal else "accuracy")
    by_setting: dict[str, list[Contender]] = {}
    for row in rows:
        title = " ".join(f"{name}={spell(value)}" for name, value in row.setting.items())
        by_setting.setdefault(title, []).append(row)
    settings = [_judge_setting(own, key, split, unequal) for own in by_setting.values()]
    conclusion = [
        f"With {title}: {sentence}" if len(settings) > 1 else sentence
        for title, own in zip(by_setting, settings, strict=True)
        for sentence in own["conclusion"]
    ]
    if len(settings) > 1:
        conclusion.insert(
            0, "These rows solve different problems, so each setting is ranked alone."
        )
    only = settings[0] if len(settings) == 1 else {}
    return {
        "score": key,
        "split": split,
        "winner": only.get("winner"),
        "winner_varied": only.get("winner_varied"),
        "chosen": only.get("chosen", []),
        "conclusion": conclusion,
        "settings": settings,
    }


def _judge_setting(rows: list[Contender], key: str, split: str, unequal: bool) -> dict[str, Any]:
    standings = [one for row in rows if (one := _standing(row, key, split))]
    standings.sort(key=lambda one: -one.mean)
    verdict: dict[str, Any] = {"setting": rows[0].setting, "winner": None, "winner_varied": None}
    verdict["chosen"] = []
    if not standings:
        return verdict | {"conclusion": [f"No run has a global {TITLES[key]}."]}
    if len({tuple(one.row.records[0].summary.get("unscored", ())) for one in standings}) > 1:
        text = "The rows' scores cover different clients, so they are not ranked."
        return verdict | {"conclusion": [text]}
    tuned = tuned_keys(standing.row.varied for standing in standings)
    if tuned and split == "test":
        text = (
            f"The rows are not ranked, since that would choose {some(tuned)} on test data. Compare "
            "in a new folder with validation data, as with data.validation = 0.15."
        )
        return verdict | {"conclusion": [text]}

    first = standings[0].row.records[0]
    names = [one["name"] for one in first.summary["classes"]]
    positive = first.summary.get("positive")
    guess = baseline(_counts(first, split), names.index(positive) if positive else None).get(key)
    if is_multi_label(first.summary):
        guess = (first.summary if split == "test" else first.summary["validation"])["baseline"].get(
            key
        )
    # Among many classes, one that no row finds is no ground to prefer any.
    hopeless = set.intersection(*(one.missed for one in standings)) - {positive}
    excused = (
        set(names) if len(names) > 2 and not unequal else hopeless if len(names) > 2 else set()
    )
    fit = [one for one in standings if not one.missed - (excused - {positive})]
    said = list(_lead(fit, key, split, guess, len(fit) < len(standings)))
    said += [
        f"{one.row.label} finds no {some(sorted(one.missed))} in some seed or in all."
        for one in standings
        if one.missed
    ]
    if len(standings) > 1 and fit:
        rivals = [one for one in standings if one is not fit[0]]
        if all(fit[0].beats(rival) for rival in rivals):
            best = fit[0].row
            verdict |= {"winner": best.method, "winner_varied": dict(best.varied)}
        said.insert(1, _margin(fit[0], rivals, key))
    said += whose_scores(standing.row.records[0].summary for standing in standings)
    if split != "test" and tuned_keys(row.varied for row in rows):  # the others may have failed
        verdict["chosen"] = _choices(standings, key, positive)
        said += [_choice_in_words(choice, key) for choice in verdict["chosen"]]
    ranking = [
        {"label": one.row.label, "mean": one.mean, "seeds": one.values}
        | {"finds_none_of": sorted(one.missed)}
        for one in standings
    ]
    return verdict | {"baseline": guess, "ranking": ranking, "conclusion": said}


def _choices(standings: list[_Standing], key: str, positive: str | None) -> list[dict[str, Any]]:
    """Return each method's best row on validation data, with that row's test score.

    `standings` are in their order on validation data. Test data has no say in the choice.
    """
    best: dict[str, _Standing] = {}
    for standing in sorted(standings, key=lambda standing: positive in standing.missed):
        best.setdefault(standing.row.method, standing)
    choices = []
    for standing in best.values():
        row = standing.row
        tested = _standing(row, key, "test")
        choices.append(
            {
                "label": row.label,
                "method": row.method,
                "varied": dict(row.varied),
                "validation": standing.mean,
                "test": tested.mean if tested else None,
            }
        )
    return choices


def _choice_in_words(choice: Mapping[str, Any], key: str) -> str:
    text = f"Validation data chooses {choice['label']} for {choice['method']}."
    if choice["test"] is None:
        return text
    return f"{text} Its test {TITLES[key]} is {Figure(key, choice['test']).in_words()}."


def _lead(
    fit: list[_Standing], key: str, split: str, guess: float | None, narrowed: bool
) -> Iterator[str]:
    blind = f"Always answering the largest class would get {Figure(key, guess).in_words()}."
    if not fit:
        yield f"No row is recommended, since each misses a whole class. {blind}"
        return
    among = "Of the rows that miss no class which matters, " * narrowed
    mean = Figure(key, fit[0].mean).in_words()
    yield f"{among}{fit[0].row.label} has the highest {split} {TITLES[key]}, {mean}. {blind}"


def _margin(best: _Standing, rivals: list[_Standing], key: str) -> str:
    if min(len(one.values) for one in (best, *rivals)) < 2:
        return "There is no winner: with one seed, any lead may be chance. Add --seeds 3."
    close = [one.row.label for one in rivals if not best.beats(one)]
    if not close:
        lead = Figure(key, best.mean - rivals[0].mean)
        return (
            f"It wins: it leads {rivals[0].row.label} by {lead.number}{' points' * bool(lead.unit)}"
            ", beyond the noise of the seeds and of the examples."
        )
    beaten = [one.row.label for one in rivals if best.beats(one)]
    clearly = f" It does lead {some(beaten)} beyond the noise." if beaten else ""
    return f"There is no winner: it is not clearly ahead of {some(close)}.{clearly}"


def _standing(row: Contender, key: str, split: str) -> _Standing | None:
    values = []
    variances = []
    for record in row.records:
        summary = record.summary
        scores = summary if split == "test" else summary.get("validation")
        value = (scores or {}).get(key, summary.get(f"{split}_{key}"))
        if value is None:
            return None
        values.append(value)
        interval = (scores or {}).get("intervals", {}).get(key)
        if interval:
            variances.append(((interval[1] - interval[0]) / 2 / NORMAL) ** 2)
        else:  # an earlier release gave none, so take the most that independent examples give
            held = [count for count in _counts(record, "test") if count] or [1]
            spread = 1 / sum(held) if key == "accuracy" else fmean(1 / n for n in held) / len(held)
            variances.append(spread / 4)
    return _Standing(row, values, fmean(variances), row.missed(split)) if values else None


def _counts(record: Record, split: str) -> list[int]:
    """The examples of each class. Where they are not stored, the training examples stand in."""
    summary = record.summary
    if split == "test":
        own = summary if summary.get("tested") else summary.get("personal") or record.details
    else:
        own = summary.get("validation")
    if own:
        return [one["tested"] for one in own["classes"]]
    return [one["samples"] for one in summary["classes"]]
