"""Which row of a comparison wins: within one setting, and only beyond the noise."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

from fedmeadow.common.tasks.figures import Figure
from fedmeadow.common.tasks.presenting import Presenter
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.scoring import NORMAL, Score, student
from fedmeadow.common.tasks.summary import Scores, Summary
from fedmeadow.common.text import some, spell
from fedmeadow.strategies.registry import is_method

# Keys that change the problem or how it is scored, and not the way to solve it.
_OF_THE_PROBLEM = (
    *("data.", "partition.", "model.limits", "model.widths"),
    *("evaluate.positive", "evaluate.sensitivity", "evaluate.held-out"),
    *("privacy.epsilon", "privacy.delta", "privacy.unit"),
)
_OF_THE_SOLUTION = (
    "data.augment",
    "data.image-size",
    "data.resize",
    "data.crop-share",
    "data.interpolation",
    "data.cache",
    "data.window",
    "data.dicom-rules",
)
_MOST_FREEDOM = 1e6


@dataclass(frozen=True)
class Contender:
    """One row of a comparison, with the summary of each seed that was completed."""

    label: str
    method: str
    varied: Mapping[str, Any]
    summaries: Sequence[Summary]


def is_tuning_key(key: str) -> bool:
    """Say whether a key is a setting to choose among, and does not change the problem."""
    return key in _OF_THE_SOLUTION or not key.startswith(_OF_THE_PROBLEM)


def is_chosen_among(key: str, tuned: bool) -> bool:
    """Say whether rows that differ in a varied key compete, or else are settings of their own.

    Whoever has `tuned` some keys wants the varied ones side by side. Only the options of single
    methods then compete, since the other methods have no row for each of their values.
    """
    table = key.partition(".")[0]
    return is_tuning_key(key) and (not tuned or table == "distill" or is_method(table))


def judge(
    rows: Sequence[Contender], task: str, key: str | None, tuned: bool = False
) -> dict[str, Any]:
    """Return the content of comparison.json.

    `key` names a score in place of the fitting one, and `tuned` says whether trials chose settings.
    """
    presenter = presenter_of(task)
    basic = presenter.basic.key
    summaries = [summary for row in rows for summary in row.summaries]
    scored = [summary for summary in summaries if summary.value(basic) is not None]
    validated = [summary.value(f"validation_{basic}") is not None for summary in scored]
    # What trials chose on validation data is flattered by it, unless rows are yet to be chosen.
    chooses = any(is_chosen_among(name, tuned) for row in rows for name in row.varied)
    split = "validation" if validated and all(validated) and (chooses or not tuned) else "test"
    fitting = presenter.compared_by(summaries, split)
    jury = _Jury(presenter, presenter.scores[key or fitting], split, fitting)
    by_setting: dict[str, list[Contender]] = {}
    verdicts: dict[str, dict[str, Any]] = {}
    for row in rows:
        apart = sorted(name for name in row.varied if not is_chosen_among(name, tuned))
        title = " ".join(f"{name}={spell(row.varied[name])}" for name in apart)
        by_setting.setdefault(title, []).append(row)
        verdicts[title] = {"setting": {name: row.varied[name] for name in apart}}
    for title, alike in by_setting.items():
        verdicts[title] |= jury.judge_setting(alike)
    settings = list(verdicts.values())
    if len(settings) == 1:
        only = settings[0]
        conclusion = only["conclusion"]
    else:
        only = {}
        conclusion = ["These rows solve different problems, so each setting is ranked alone."]
        for title, verdict in verdicts.items():
            conclusion += [f"With {title}: {sentence}" for sentence in verdict["conclusion"]]
    return {
        "task": task,
        "score": jury.score.key,
        "split": split,
        "winner": only.get("winner"),
        "winner_varied": only.get("winner_varied"),
        "chosen": only.get("chosen", []),
        "conclusion": conclusion,
        "settings": settings,
    }


@dataclass(frozen=True)
class _Standing:
    """One row's score on one split."""

    row: Contender
    score: Score
    values: list[float]  # by seed
    sampling: float  # the variance that comes from the examples being these and not others
    missed: set[str]  # the classes of which some seed finds no example

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def merit(self) -> float:
        """The mean, with the sign by which more is better."""
        return self.mean if self.score.higher_is_better else -self.mean

    def beats(self, other: "_Standing") -> bool:
        """Apply Welch's test to the seeds, with the noise of the examples added."""
        seeds = [self.values, other.values]
        if min(map(len, seeds)) < 2:
            return False
        of_means = [(variance(values) / len(values), len(values)) for values in seeds]
        noise = self.sampling + other.sampling + sum(spread for spread, _ in of_means)
        unsure = sum(spread**2 / (count - 1) for spread, count in of_means)
        reach = float(student(min(noise**2 / unsure, _MOST_FREEDOM))) if unsure else NORMAL
        return self.merit - other.merit > reach * math.sqrt(noise)


@dataclass(frozen=True)
class _Jury:
    """Ranks rows by one score on one split."""

    presenter: Presenter
    score: Score
    split: str
    fitting: str  # the key of the score that fits the data

    def judge_setting(self, rows: list[Contender]) -> dict[str, Any]:
        """Return the verdict on rows that solve the same problem."""
        standings = list(filter(None, (self._standing(row, self.split) for row in rows)))
        standings.sort(key=lambda standing: -standing.merit)
        verdict: dict[str, Any] = {"winner": None, "winner_varied": None, "chosen": []}
        obstacle = self._why_unranked(standings)
        if obstacle:
            return verdict | {"conclusion": [obstacle]}

        first = standings[0].row.summaries[0]
        baseline = self.presenter.baseline(first.on_split(self.split) or Scores(), self.score.key)
        missed_by_all = set.intersection(*(standing.missed for standing in standings))
        excused = self.presenter.may_be_missed(first, missed_by_all, self.fitting)
        fit = [standing for standing in standings if standing.missed <= excused]
        said = [f"{self._leader(fit, standings)} {self.presenter.guess_in_words(baseline)}"]
        if len(standings) > 1 and fit:
            best = fit[0]
            # A method's own rows are its rivals only where there is no other method.
            others = [standing for standing in standings if standing is not best]
            rivals = [other for other in others if other.row.method != best.row.method] or others
            if all(best.beats(rival) for rival in rivals):
                verdict["winner"] = best.row.method
                verdict["winner_varied"] = dict(best.row.varied)
            said.append(_margin(best, rivals))
        said += [
            f"{standing.row.label} finds no {some(sorted(standing.missed))} in some seed or in all."
            for standing in standings
            if standing.missed
        ]
        said += self.presenter.whose_scores([standing.row.summaries[0] for standing in standings])
        # All rows count here, since the other values of a key may have failed.
        if self.split != "test" and _tuned_keys(rows):
            verdict["chosen"] = self._choices(standings, first.positive)
            said += map(self._choice_in_words, verdict["chosen"])
        ranking = [
            {
                "label": standing.row.label,
                "mean": standing.mean,
                "seeds": standing.values,
                "finds_none_of": sorted(standing.missed),
            }
            for standing in standings
        ]
        return verdict | {"baseline": baseline.value, "ranking": ranking, "conclusion": said}

    def _standing(self, row: Contender, split: str) -> _Standing | None:
        """Return None unless each of the row's seeds has the score."""
        key = self.score.key
        values = []
        variances = []
        missed = set()
        for summary in row.summaries:
            value = (summary.on_split(split) or Scores()).value(key)
            if value is None:
                value = summary.value(f"{split}_{key}")
            if value is None:
                return None
            values.append(value)
            presenter = presenter_of(summary.task)
            variances.append(presenter.sampling_variance(summary, split, key))
            missed |= presenter.missed(summary, split)
        return _Standing(row, self.score, values, fmean(variances), missed) if values else None

    def _why_unranked(self, standings: list[_Standing]) -> str:
        if not standings:
            return f"No run has a global {self.score.title}."
        rows = [standing.row for standing in standings]
        if len({tuple(row.summaries[0].unscored) for row in rows}) > 1:
            return "The rows' scores cover different clients, so they are not ranked."
        tuned = _tuned_keys(rows)
        if tuned and self.split == "test":
            return (
                f"The rows are not ranked, since that would choose {some(tuned)} on test data. "
                "Compare in a new folder with validation data, as with data.validation = 0.15."
            )
        return ""

    def _leader(self, fit: list[_Standing], standings: list[_Standing]) -> str:
        if not fit:
            return "No row is recommended, since each misses a whole class."
        among = "" if fit == standings else "Of the rows that miss no class which matters, "
        best = "highest" if self.score.higher_is_better else "lowest"
        mean = Figure(self.score, fit[0].mean).in_words()
        return f"{among}{fit[0].row.label} has the {best} {self.split} {self.score.title}, {mean}."

    def _choices(self, standings: list[_Standing], positive: str | None) -> list[dict[str, Any]]:
        """Return each method's best row on validation data, with that row's test score.

        `standings` are in their order on validation data. Test data has no say in the choice.
        """
        best: dict[str, _Standing] = {}
        for standing in sorted(standings, key=lambda standing: positive in standing.missed):
            best.setdefault(standing.row.method, standing)
        choices = []
        for standing in best.values():
            row = standing.row
            tested = self._standing(row, "test")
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

    def _choice_in_words(self, choice: Mapping[str, Any]) -> str:
        text = f"Validation data chooses {choice['label']} for {choice['method']}."
        if choice["test"] is None:
            return text
        tested = Figure(self.score, choice["test"]).in_words()
        return f"{text} Its test {self.score.title} is {tested}."


def _margin(best: _Standing, rivals: list[_Standing]) -> str:
    """Return a sentence on whether the best row's lead is beyond the noise."""
    if min(len(standing.values) for standing in (best, *rivals)) < 2:
        return "There is no winner: with one seed, any lead may be chance. Add --seeds 3."
    close = [rival.row.label for rival in rivals if not best.beats(rival)]
    if not close:
        lead = Figure(best.score, best.merit - rivals[0].merit).as_difference()
        return (
            f"It wins: it leads {rivals[0].row.label} by {lead}, beyond the noise of the seeds "
            "and of the examples."
        )
    beaten = [rival.row.label for rival in rivals if best.beats(rival)]
    clearly = f" It does lead {some(beaten)} beyond the noise." if beaten else ""
    return f"There is no winner: it is not clearly ahead of {some(close)}.{clearly}"


def _tuned_keys(rows: Iterable[Contender]) -> list[str]:
    """Return the tuning keys that have several values among these rows."""
    values: dict[str, set[str]] = {}
    for row in rows:
        for key in filter(is_tuning_key, row.varied):
            values.setdefault(key, set()).add(spell(row.varied[key]))
    return sorted(key for key in values if len(values[key]) > 1)
