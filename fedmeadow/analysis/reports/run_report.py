"""What one run left behind, and its report."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from fedmeadow.analysis.charts import LineChart, axis_of, line_chart
from fedmeadow.analysis.model_scores import (
    curve_charts,
    gains,
    model_title,
    pooled_personal,
    score_tables,
)
from fedmeadow.analysis.page import Gallery, Prose, Section, Sources, listing, render_page
from fedmeadow.analysis.privacy.statement import NO_PRIVACY, describe_privacy, sites_kept_scores
from fedmeadow.analysis.reports.findings import finding_sections
from fedmeadow.common.tasks.figures import (
    MOST_ROWS,
    Cell,
    Figure,
    Table,
    count_cell,
    heading,
    stage_titles,
)
from fedmeadow.common.tasks.presenting import Presenter
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.summary import ClientScores, Details, Scored, Summary
from fedmeadow.common.text import list_failures, size_in_words, some

_FEW_TESTS = 200


@dataclass(frozen=True)
class Record:
    """A run's summary, its details, its lines of metrics and the text of its config.toml."""

    summary: Summary
    details: Details | None  # None unless it was completed
    rounds: list[dict[str, Any]]
    config: str
    damage: list[str] = field(default_factory=list)  # to the files that it was read from

    @property
    def caveats(self) -> list[str]:
        """The run's caveats, and then those on its files."""
        return list(dict.fromkeys([*self.summary.caveats, *self.damage]))

    def curve(self, key: str, factor: float = 1.0) -> dict[int, float]:
        """Return one value of the metrics, times `factor`, for each round that has it."""
        logged = [line for line in self.rounds if line.get(key) is not None]
        return {line["round"]: factor * line[key] for line in logged}

    def partial_curves(self, key: str, factor: float) -> dict[str, dict[int, float]]:
        """Return a test score of the rounds that lack some clients, by a label that names those."""
        curves: dict[str, dict[int, float]] = {}
        for line in self.rounds:
            score = line.get("partial", {}).get(key)
            if score is not None:
                label = f"test, without {some(line['unscored'], 50)}"
                curves.setdefault(label, {})[line["round"]] = factor * score
        return curves

    def total(self, key: str) -> float:
        """Return the sum of one value of the metrics over all rounds."""
        return sum(self.curve(key).values())


def run_report(record: Record) -> str:
    """Return a run's report.html, however the run ended."""
    summary = record.summary
    sizes = [f"{summary.rounds:,} rounds"]
    if summary.classes:
        sizes.insert(0, f"{len(summary.classes):,} classes")
    if summary.clients:
        sizes.insert(0, f"{len(summary.clients):,} clients")
    if summary.status == "completed":
        conclusion = [*record.caveats, *_conclude(record)]
    else:
        verb = "failed" if summary.status == "failed" else "was interrupted"
        conclusion = [
            f"The run {verb} after round {summary.rounds}.",
            f"{summary.error or ''} Completed rounds are saved; --resume goes on from there.",
            *record.caveats,
        ]
    sections = [*_scores(record), *finding_sections(summary.findings), *_costs(record)]
    alarm = summary.status != "completed" or bool(record.caveats or summary.warnings)
    return render_page(summary.method, ", ".join(sizes), conclusion, sections, alarm)


def learning_charts(record: Record) -> dict[str, LineChart]:
    """Return the charts of the score and of the loss by round, by the names of their files."""
    presenter = presenter_of(record.summary.task)
    score = presenter.followed(presenter.lead(record.summary).key)
    factor, unit = axis_of(score)
    curves = {
        "test, before any finish": record.curve(score.key, factor),
        "validation": record.curve(f"validation_{score.key}", factor),
        **record.partial_curves(score.key, factor),
    }
    charts = {
        "learning": line_chart(heading(score) + unit, curves),
        "loss": line_chart("Training loss", {"mean over clients": record.curve("train_loss")}),
    }
    return {name: chart for name, chart in charts.items() if chart}


def _scores(record: Record) -> Iterator[Section]:
    summary = record.summary
    details = record.details
    presenter = presenter_of(summary.task)
    yield from score_tables(summary)
    if details:
        yield Gallery("Curves", list(curve_charts(summary.task, details.curves).values()))
    if summary.columns:
        yield _column_table(presenter, summary)
    if details and not summary.hides_clients:
        yield from presenter.holdings(summary, details)
    yield Gallery("Learning", list(learning_charts(record).values()))
    if not details:
        return
    if summary.value(presenter.basic.key) is not None:
        yield from presenter.mistakes(summary, details)
    if not summary.hides_clients:
        yield _client_table(presenter, summary, details)
    breakdowns: dict[str, dict[str, Scored]] = {
        "Domain": {domain.name: domain for domain in summary.domains},
        "Model": {model_title(model): model for model in summary.models},
    }
    for kind, by_name in breakdowns.items():
        rows: list[list[Cell]] = [
            [name, Figure.of(presenter.basic, scored)] for name, scored in by_name.items()
        ]
        if len(rows) > 1:
            yield Table(f"By {kind.lower()}", [kind, heading(presenter.basic)], rows, has_bars=True)


def _column_table(presenter: Presenter, summary: Summary) -> Table:
    remarks = presenter.remarks(summary)
    digits = ".2f" if summary.columns[0].effect >= 0.1 else ".2g"
    rows = [
        [column.name, f"{column.effect:{digits}}", column.raised_by] for column in summary.columns
    ]
    aside = (
        f"The effect is the standard deviation of the model's {remarks.moved} as one column "
        "varies and the others stay. It describes the model, and is no claim about causes."
    )
    return Table("Which columns matter", ["Column", "Effect", remarks.raising], rows, aside)


def _client_table(presenter: Presenter, summary: Summary, details: Details) -> Table:
    basic = presenter.basic
    stages = list(summary.stages) if summary.value(basic.key) is not None else []
    pairs = list(zip(summary.clients, details.clients, strict=True))
    pairs.sort(key=lambda pair: _served(presenter, pair[0]))
    rows = []
    for client, counted in pairs[:MOST_ROWS]:
        values = [counted.stages.get(stage) for stage in stages]
        values += [client.value(basic.key), client.value(f"personal_{basic.key}")]
        row: list[Cell] = [client.name, count_cell(client.samples), count_cell(counted.tested)]
        rows.append(row + [Figure(basic, value) for value in values])
    columns = ["Client", "Training examples", "Test examples"]
    columns += [title.capitalize() for title in stage_titles(stages)]
    columns += ["Global model", "Personal model"]
    aside = (
        f"{heading(basic)}{' in percent' if basic.is_share else ''}, worst first, on the client's "
        "own test examples. For a dealt client, the last two columns take the whole test set, and "
        "weigh it by the mix of the client's training examples."
    )
    return Table("By client", columns, rows, aside, has_bars=True)


def _served(presenter: Presenter, client: ClientScores) -> float:
    """Return a client's basic score with the global model, or else its own, or else infinity."""
    for key in (presenter.basic.key, f"personal_{presenter.basic.key}"):
        value = client.value(key)
        if value is not None:
            return value
    return math.inf


def _costs(record: Record) -> Iterator[Section]:
    summary = record.summary
    yield Prose("Privacy", list(describe_privacy(summary)) or [NO_PRIVACY])
    seconds = timedelta(seconds=round(record.total("seconds")))
    cost = (
        f"The rounds took {seconds}. They sent {size_in_words(record.total('bytes_down'))} to the "
        f"clients, and {size_in_words(record.total('bytes_up'))} back. That leaves out the "
        "finishes; the notes give the size of their statistics."
    )
    yield Prose("Traffic and time", [cost])
    traffic = {way: record.curve(f"bytes_{way}", 1e-6) for way in ("down", "up")}
    if traffic["down"] == traffic["up"]:
        traffic = {"each way": traffic["up"]}
    time = line_chart("Seconds", {"a round": record.curve("seconds")})
    yield Gallery("", [time, line_chart("Megabytes", traffic)])
    failures = [
        f"Round {line['round']} left out {list_failures(line['failures'])}."
        for line in record.rounds
        if line["failed"]
    ]
    yield listing("Failures", failures, "Every reply was used.")
    yield listing("Notes", summary.notes)
    versions = " ".join(f"{name} {version}" for name, version in summary.versions.items())
    yield Sources("The experiment", {"config.toml": record.config}, versions)


def _conclude(record: Record) -> Iterator[str]:
    summary = record.summary
    presenter = presenter_of(summary.task)
    if summary.tested or summary.value(presenter.basic.key) is not None:
        yield from _global_model(presenter, summary)
    elif sites_kept_scores(summary):
        yield "There is no global score. Under a privacy budget, real sites keep theirs."
    else:
        yield "There is no global score: the method has no global model, or there is no test data."
    yield from summary.warnings
    yield from gains(summary)
    yield from presenter.remarks(summary).weaknesses
    score = presenter.followed(presenter.lead(summary).key)
    if score == presenter.basic:
        yield from _clients_in_words(presenter, summary)
    elif summary.personal:
        personal = Figure.of(score, summary.personal).in_words()
        yield f"The personal models have a {score.title} of {personal}."
    if 0 < summary.tested < _FEW_TESTS:
        yield f"There are only {summary.tested} test examples, so these scores are rough."
    troubled = sum(bool(line["failed"]) for line in record.rounds)
    if troubled:
        yield f"Replies were left out of {troubled} of the rounds. See the failures below."


def _global_model(presenter: Presenter, summary: Summary) -> Iterator[str]:
    covered = f", without {some(summary.unscored)}," if summary.unscored else ""
    yield from presenter.headline(summary, covered)
    score = presenter.followed(presenter.lead(summary).key)
    stages = summary.stages_of(score.key)
    trained = stages.get("trained")
    released = summary.value(score.key)
    if len(stages) > 1 and trained is not None and released is not None:
        finishes = " and ".join(list(stages)[1:])
        verb = "gained" if released >= trained else "lost"
        change = Figure(score, abs(released - trained)).as_difference()
        yield f"Finishing with {finishes} {verb} {change} of {score.title}."
    if summary.selected:
        title = presenter.scores[summary.selected.score].title
        yield f"Round {summary.selected.round} was released, for its validation {title}."


def _clients_in_words(presenter: Presenter, summary: Summary) -> Iterator[str]:
    """Yield the weakest client, and the personal score beside a global one that compares."""
    basic = presenter.basic
    weakest = min(summary.clients, key=lambda client: _served(presenter, client))
    lowest = _served(presenter, weakest)
    if math.isfinite(lowest):
        yield f"The weakest client is {weakest.name}, at {Figure(basic, lowest).in_words()}."
    personal = Figure(basic, summary.value(f"personal_{basic.key}"))
    if personal.value is None:
        return
    pooled = pooled_personal(summary)
    if pooled:
        figure = Figure.of(basic, pooled).in_words()
        yield f"Over all test examples, the personal models' {basic.title} is {figure}."
        return
    text = f"On data like each client's own, its personal model averages {personal.in_words()}"
    if summary.value(basic.key) is not None and summary.fairness:
        text += f", and the global model {Figure(basic, summary.fairness.mean).in_words()}"
    yield f"{text}."
