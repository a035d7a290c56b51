"""A model card in Markdown: the data, the sites, the method, the scores, limits and versions."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from fedmeadow.analysis.model_scores import gains, score_tables
from fedmeadow.analysis.privacy.statement import describe_sent, sites_kept_scores
from fedmeadow.analysis.reports.applied_settings import idle_keys
from fedmeadow.analysis.reports.record import Record
from fedmeadow.analysis.table_files import as_markdown, markdown_text
from fedmeadow.common.config.data_table import HUB
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.tasks.figures import Cell, Table, count_cell
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.summary import ExternalScores, Summary
from fedmeadow.common.text import spell

_PATHS = ("data.source", "distill.proxy", "model.pretrained")
_NOT_OF_THE_MODEL = ("format", "auto.", "faults.", "log.")
_MOST_SITES = 100


def model_card(record: Record, digest: str, external: Mapping[str, ExternalScores]) -> str:
    """Return the card of a completed run's model.

    Args:
        record: The run.
        digest: The SHA-256 of its model file.
        external: The results of `evaluate`, by their titles.
    """
    summary = record.summary
    settings = record.settings
    remarks = presenter_of(summary.task).remarks(summary)
    data = _escaped(_data(summary, settings, remarks.training_examples))
    limits = _escaped(_limits(record, external, remarks.limits))
    sections = {
        "Model": [
            *_escaped(_model(summary, settings)),
            f"The SHA-256 of model.safetensors is `{digest}`.",
        ],
        "Intended use": [
            "*To be written by the authors: who may use this model, for what, and for what not.*"
        ],
        "Data": [*data, *map(as_markdown, remarks.data_tables)],
        "Sites": [as_markdown(_sites(record)), *_escaped(describe_sent(summary, settings))],
        "Scores": _run_scores(summary),
        **{f"External test: {title}": _scores(result) for title, result in external.items()},
        "Limits": ["\n".join(f"- {text}" for text in limits)],
        "Settings": [as_markdown(_settings(record))],
        "Versions": [", ".join(f"{name} {number}" for name, number in summary.versions.items())],
    }
    blocks = [f"# Model card: {markdown_text(summary.method)}"]
    for title, paragraphs in sections.items():
        blocks += [f"## {markdown_text(title)}", *paragraphs]
    return "\n\n".join(block.strip() for block in blocks) + "\n"


def _escaped(sentences: Iterable[str]) -> list[str]:
    return list(map(markdown_text, sentences))


def _model(summary: Summary, settings: Mapping[str, Any]) -> Iterator[str]:
    model = summary.models[0]
    brings_weights = modality_named(settings.get("data.kind", "auto")).settings.brings_weights
    is_pretrained = settings.get("model.pretrained") or brings_weights
    start = "pre-trained" if is_pretrained else "random"
    yield (
        f"It is a {_without_folder(model.architecture)} with {model.parameters:,} parameters, "
        f"trained from a {start} start by {summary.method}, for {summary.rounds:,} rounds "
        f"on {len(summary.clients):,} clients."
    )
    chosen = summary.selected
    if chosen:
        yield f"Round {chosen.round} was released, for its validation {chosen.score}."
    if summary.temperature:
        yield f"It is calibrated on validation data, at a temperature of {summary.temperature:.3g}."
    sensitivity = settings.get("evaluate.sensitivity")
    if sensitivity:
        yield f"Its threshold was set for a sensitivity of {sensitivity:g} on validation data."


def _data(summary: Summary, settings: Mapping[str, Any], trained: int) -> Iterator[str]:
    if trained:
        yield f"It was trained on {trained:,} examples."
    for split in ("test", "validation"):
        scores = summary.on_split(split)
        if scores and scores.tested:
            is_grouped = scores.tested_groups < scores.tested
            groups = f", in {scores.tested_groups:,} groups" if is_grouped else ""
            yield f"The {split} set has {scores.tested:,} examples{groups}."
    if summary.tested_groups < summary.tested:
        yield "At no site does a group have examples in both the training and the test set."
    if settings.get("evaluate.sealed"):
        yield "The test set was sealed during the rounds."


def _sites(record: Record) -> Table:
    clients = record.summary.clients
    rows: list[list[Cell]] = []
    for place, client in enumerate(clients[:_MOST_SITES]):
        tested = record.details.clients[place].tested if record.details else None
        rows.append([client.name, count_cell(client.samples), count_cell(tested)])
    aside = f"These are the first {_MOST_SITES}." if len(clients) > _MOST_SITES else ""
    return Table("", ["Site", "Training examples", "Test examples"], rows, aside)


def _run_scores(summary: Summary) -> list[str]:
    if sites_kept_scores(summary):
        return ["The sites kept their scores to themselves."]
    if summary.baseline is None:
        return ["This run is of an earlier release. `fedmeadow evaluate` gives it such scores."]
    return _scores(summary, gains(summary))


def _scores(result: Summary | ExternalScores, more: Iterable[str] = ()) -> list[str]:
    blocks = _escaped([*presenter_of(result.task).headline(result), *more])
    for table in score_tables(result):
        blocks += [f"### {table.title}", as_markdown(table)]
    return blocks


def _limits(
    record: Record, external: Mapping[str, ExternalScores], of_task: list[str]
) -> Iterator[str]:
    summary = record.summary
    yield from record.caveats
    yield from summary.warnings
    for title, result in external.items():
        yield from (f"{title}: {text}" for text in (*result.caveats, *result.warnings))
    if summary.tested and not external:
        yield "The test examples come from the sites that trained the model, not from a new one."
    if summary.tested and summary.tested_groups == summary.tested:
        yield "No two test examples are known to share a patient. If some do, the scores flatter."
    yield from of_task
    yield "The intervals cover the choice of test examples, and not the luck of one training run."


def _settings(record: Record) -> Table:
    left_out = (*_NOT_OF_THE_MODEL, *idle_keys(record))
    rows = [
        [key, _shown(key, value)]
        for key, value in record.settings.items()
        if not key.startswith(left_out)
    ]
    return Table("", ["Key", "Value"], rows)


def _shown(key: str, value: object) -> str:
    """Return a setting's value. A path may name a person or a machine, so only its end is shown."""
    if key == "model.name":
        return _without_folder(spell(value))
    if key not in _PATHS or isinstance(value, bool):
        return spell(value)
    paths = value if isinstance(value, list) else [value]
    return ", ".join(PurePath(str(path)).name for path in paths)


def _without_folder(architecture: str) -> str:
    """Return an architecture's name. That of a text encoder may be a path."""
    is_folder = architecture.startswith(f"{HUB}/")
    return HUB + PurePath(architecture).name if is_folder else architecture
