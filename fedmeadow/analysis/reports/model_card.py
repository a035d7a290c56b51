"""A model card in Markdown: the data, the sites, the method, the scores, limits and versions."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from fedmeadow.analysis.privacy_words import describe_privacy, hides_clients
from fedmeadow.analysis.record import Record
from fedmeadow.analysis.score_tables import score_tables
from fedmeadow.analysis.tables import Cell, Table, markdown_text
from fedmeadow.analysis.verdict import gains, headline, is_multi_label
from fedmeadow.common.config.data_table import HUB
from fedmeadow.common.config.settings import flatten
from fedmeadow.common.text import some, spell

_PATHS = ("data.source", "distill.proxy", "model.pretrained")
_NOT_OF_THE_MODEL = ("format", "auto.", "faults.", "log.")
_MOST_SITES = 100


def model_card(record: Record, digest: str, external: Mapping[str, Mapping[str, Any]]) -> str:
    """`digest` is the model file's SHA-256. `external` are the results of `evaluate`, by title."""
    summary = record.summary
    settings = flatten(tomllib.loads(record.config))
    sites = summary["clients"]
    sections = {
        "Model": [
            *_sentences(_model(summary, settings)),
            f"The SHA-256 of model.safetensors is `{digest}`.",
        ],
        "Intended use": [
            "*To be written by the authors: who may use this model, for what, and for what not.*"
        ],
        "Data": [*_sentences(_data(summary, settings)), _classes(summary).markdown()],
        "Sites": [_sites(record).markdown(), *_sentences(_sent(summary, settings))],
        "Scores": _scores(summary, sites),
        **{f"External test: {k}": _scores(own, own["sites"]) for k, own in external.items()},
        "Limits": ["\n".join(f"- {text}" for text in _sentences(_limits(record, external)))],
        "Settings": [_settings(settings).markdown()],
        "Versions": [", ".join(f"{k} {version}" for k, version in summary["versions"].items())],
    }
    blocks = [f"# Model card: {markdown_text(summary['method'])}"]
    for title, own in sections.items():
        blocks += [f"## {markdown_text(title)}", *own]
    return "\n\n".join(block.strip() for block in blocks) + "\n"


def _sentences(said: Iterator[str]) -> list[str]:
    return list(map(markdown_text, said))


def _model(summary: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    model = summary["models"][0]
    pretrained = settings.get("model.pretrained") or settings.get("data.kind") == "text"
    start = "pre-trained" if pretrained else "random"
    yield (
        f"It is a {_named(model['architecture'])} with {model['parameters']:,} parameters, "
        f"trained from a {start} start by {summary['method']}, for {summary['rounds']:,} rounds "
        f"on {len(summary['clients']):,} clients."
    )
    chosen = summary.get("selected")
    if chosen:
        yield f"Round {chosen['round']} was released, for its validation {chosen['score']}."
    temperature = summary.get("temperature")
    if temperature:
        yield f"It is calibrated on validation data, with the temperature {temperature:.3g}."
    sensitivity = settings.get("evaluate.sensitivity")
    if sensitivity:
        yield f"Its threshold was set for a sensitivity of {sensitivity:g} on validation data."


def _data(summary: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    counted = "classes" if hides_clients(summary) and not is_multi_label(summary) else "clients"
    trained = sum(one["samples"] or 0 for one in summary[counted])
    if trained:
        yield f"It was trained on {trained:,} examples."
    for split, own in (("test", summary), ("validation", summary.get("validation"))):
        if own and own.get("tested"):
            grouped = own["tested_groups"] < own["tested"]
            groups = f", in {own['tested_groups']:,} groups" * grouped
            yield f"The {split} set has {own['tested']:,} examples{groups}."
    if summary.get("tested_groups", 0) < summary.get("tested", 0):
        yield "At no site does a group have examples in both the training and the test set."
    if settings.get("evaluate.sealed"):
        yield "The test set was sealed during the rounds."


def _classes(summary: Mapping[str, Any]) -> Table:
    rows: list[list[Cell]] = [[one["name"], _count(one["samples"])] for one in summary["classes"]]
    return Table("", "", ["Class", "Training examples"], rows)


def _sites(record: Record) -> Table:
    clients = record.summary["clients"]
    details = record.details
    tested = [one["tested"] for one in details["clients"]] if details else [None] * len(clients)
    rows: list[list[Cell]] = [
        [c["name"], _count(c["samples"]), _count(n)] for c, n in zip(clients, tested, strict=True)
    ]
    more = f"These are the first {_MOST_SITES}." * (len(rows) > _MOST_SITES)
    return Table("", "", ["Site", "Training examples", "Test examples"], rows[:_MOST_SITES], more)


def _count(count: int | None) -> Cell:
    return "n/a" if count is None else count


def _sent(summary: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    if hides_clients(summary):
        yield from describe_privacy(summary)
        return
    yield (
        "Each site sent its counts of classes, what its methods need of its training, and counts "
        "and histograms for the scores. It sent no example."
    )
    secure = [
        key.removesuffix(".secure") for key in settings if key.endswith(".secure") and settings[key]
    ]
    if secure:
        yield f"Secure sums were asked for in: {some(secure)}."


def _scores(scores: Mapping[str, Any], sites: Sequence[Mapping[str, Any]]) -> list[str]:
    if scores["accuracy"] is None and (scores.get("privacy") or {}).get("epsilon"):
        return ["The sites kept their scores to themselves."]
    if "baseline" not in scores:
        return ["This run is of an earlier release. `fedmeadow evaluate` gives it such scores."]
    blocks = [*_sentences(headline(scores)), *_sentences(gains(scores, sites))]
    for table in score_tables(scores, sites):
        blocks += [f"### {table.title}", table.markdown()]
    return blocks


def _limits(record: Record, external: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    summary = record.summary
    yield from (*record.caveats, *summary.get("warnings", ()))
    for title, own in external.items():
        yield from (f"{title}: {text}" for text in (*own["caveats"], *own["warnings"]))
    if not external and summary["accuracy"] is not None:
        yield "The test examples come from the sites that trained the model, not from a new one."
    if summary.get("tested") and summary["tested_groups"] == summary["tested"]:
        yield "No two test examples are known to share a patient. If some do, the scores flatter."
    if not summary.get("temperature"):
        yield "The probabilities were not calibrated on validation data."
    yield "The probabilities do not fit a place where the classes have other rates."
    yield "The intervals cover the choice of test examples, and not the luck of one training run."


def _settings(settings: Mapping[str, Any]) -> Table:
    """A path may name a person or a machine, so only its end is shown."""

    def shown(key: str, value: object) -> str:
        if key not in _PATHS or isinstance(value, bool):
            return spell(_named(value) if key == "model.name" else value)
        return ", ".join(
            PurePath(str(one)).name for one in (value if isinstance(value, list) else [value])
        )

    kept = {key: value for key, value in settings.items() if not key.startswith(_NOT_OF_THE_MODEL)}
    return Table("", "", ["Key", "Value"], [[key, shown(key, own)] for key, own in kept.items()])


def _named(architecture: object) -> object:
    """A text encoder's folder is a path too."""
    is_folder = str(architecture).startswith(f"{HUB}/")
    return HUB + PurePath(str(architecture)).name if is_folder else architecture
