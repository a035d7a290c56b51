"""What a real site keeps of a run: the experiment, a record of all that it sent, and its scores."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import tomli_w
from flwr.app import Message, RecordDict

from fedmeadow.client.state import own_files
from fedmeadow.common.privacy.modes import mode_in_words
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.handshake import SITE_INFO, RunSetup
from fedmeadow.common.protocol.packing import unpack
from fedmeadow.common.storage import write_text
from fedmeadow.common.tasks.figures import Figure
from fedmeadow.common.tasks.registry import DEFAULT_TASK, task_type
from fedmeadow.common.tasks.scoring import Score
from fedmeadow.common.text import size_in_words

_FORMAT = 1
_MODEL = "model"
_EXPERIMENT = "experiment.toml"
_SCORES = "scores.json"
_SENT = "sent.jsonl"


@dataclass(frozen=True)
class Entry:
    """One reply, as it left the site."""

    setup: RunSetup
    line: dict[str, Any]

    @classmethod
    def of(cls, setup: RunSetup, name: str, message: Message, reply: Message) -> Self:
        """Return the entry for the reply that the site of this name gives to a message."""
        kind = message.metadata.message_type
        now = datetime.now(UTC).isoformat(timespec="seconds")
        line: dict[str, Any] = {"format": _FORMAT, "time": now, "task": wire.TASKS[kind]}
        if reply.has_error():
            line["error"] = reply.error.reason
        elif kind == wire.DESCRIBE:
            line["description"] = json.loads(str(reply.content[SITE_INFO][SITE_INFO]))
        elif wire.LACKS_FROZEN not in reply.content:
            line |= _asked(unpack(message.content).get(name))
            sent = unpack(reply.content).get(name, "The message was for another site.")
            line |= {"error": sent} if isinstance(sent, str) else _sent(sent)
        return cls(setup, line)

    @property
    def error(self) -> str | None:
        """The reason that the reply gives, if it is an error."""
        return self.line.get("error")

    @property
    def took_release(self) -> bool:
        """Whether the site has received the released model with this reply."""
        return self.line["task"] == wire.TASKS[wire.RELEASE] and "numbers" in self.line

    def keep(self, folder: Path) -> None:
        """Append it to the record in a run's folder, and store the experiment if that is new."""
        with own_files(folder):
            tables = self.setup.experiment.to_tables()
            text = tomli_w.dumps(tables)
            stored = folder / _EXPERIMENT
            line = self.line
            if not stored.exists() or stored.read_bytes() != text.encode():
                write_text(stored, text)
                line = line | {"experiment": tables}  # so that no later one can erase it
            with (folder / _SENT).open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")

    def in_words(self) -> str:
        """Return it as a line of the site's log."""
        if self.error:
            return f"Failed: {self.error}"
        if "description" in self.line:
            return f"{self._run_in_words()} {_description_in_words(self.line['description'])}"
        if "numbers" not in self.line:
            return "Asked for the model's frozen weights."
        return self._release_in_words() if self.took_release else self._reply_in_words()

    def _run_in_words(self) -> str:
        experiment = self.setup.experiment
        if self.setup.describes:
            return (
                f"The run {self.setup.run} describes the cohort of {experiment.partition.clients} "
                f"sites{mode_in_words(experiment.privacy)}, and trains nothing."
            )
        return (
            f"The run {self.setup.run} is {experiment.method} with {experiment.model.name}, "
            f"among {experiment.partition.clients} sites, for {experiment.rounds} rounds"
            f"{mode_in_words(experiment.privacy)}."
        )

    def _release_in_words(self) -> str:
        numbers = self.line["numbers"]
        if not numbers:
            return f"Received the models. This site's own scores stay here, in {_SCORES}."
        score = self._basic_score()
        shared = Figure(score, numbers.get(score.key)).in_words()
        personal = Figure(score, numbers.get(f"personal_{score.key}")).in_words()
        title = _capitalised(score.title)
        return f"Received the models. {title} here: {shared} shared, {personal} personal."

    def _reply_in_words(self) -> str:
        line = self.line
        sizes = [f"{name} ({size_in_words(size)})" for name, size in line["bytes"].items()]
        number = line.get("round", 0)
        rounds = self.setup.experiment.rounds
        place = f"Round {number} of {rounds}, " if 0 < number <= rounds else ""
        by = f" by {'+'.join(line['methods'])}" if "question" in line and line["methods"] else ""
        if self.setup.describes and "question" in line:
            by = f" for {line['question']}"
        text = _capitalised(f"{place}{line['task']}{by}: sent {', '.join(sizes) or 'no arrays'}.")
        if "loss" not in line["numbers"]:  # only an evaluation reports that
            return text
        score = self._basic_score()
        figure = Figure(score, line["numbers"].get(score.key))
        return f"{text} {_capitalised(score.title)} here: {figure.in_words()}."

    def _basic_score(self) -> Score:
        model = self.setup.model
        return task_type(model.task if model else DEFAULT_TASK).scores[0]


def _description_in_words(description: Mapping[str, Any]) -> str:
    if description.get("declared"):
        return "Sent nothing that depends on this site's examples."
    counts = " and counts" if description.get("counts") else ", and no counts"
    report = ", and a report on each column" if description.get("columns") else ""
    return f"Sent this site's class names{counts}{report}."


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def first_experiment(folder: Path) -> dict[str, Any]:
    """Return the tables of the experiment with which the run began, or none if it is new here."""
    return next((line["experiment"] for line in _lines(folder) if "experiment" in line), {})


def began_with_0_3(folder: Path) -> bool:
    """Return whether it was that release which first described the site for this run."""
    descriptions = (line["description"] for line in _lines(folder) if "description" in line)
    first = next(descriptions, None)
    return first is not None and "declared" not in first


def is_private_run_of_earlier_release(folder: Path) -> bool:
    """Return whether the site described itself for this run before budgets needed declarations."""
    if not began_with_0_3(folder):
        return False
    return bool(first_experiment(folder).get("privacy", {}).get("epsilon"))


def _lines(folder: Path) -> Iterator[dict[str, Any]]:
    with own_files(folder):
        if not (folder / _SENT).exists():
            return
        with (folder / _SENT).open("rb") as file:
            for line in file:
                with suppress(ValueError):  # a process that was killed may have left half a line
                    yield json.loads(line)


def keep_scores(folder: Path, scores: Mapping[str, float]) -> None:
    """Write a client's scores of the released model to its folder."""
    with own_files(folder):
        write_text(folder / _SCORES, json.dumps({"format": _FORMAT, **scores}, indent=2) + "\n")


def _asked(request: RecordDict | str | None) -> dict[str, Any]:
    if not isinstance(request, RecordDict):
        return {}
    config: Mapping[str, Any] = request.config_records.get(wire.CONFIG, {})
    asked = {"round": config.get(wire.ROUND, 0), "methods": json.loads(config.get("parts", "{}"))}
    if "question" in config:
        asked["question"] = config["question"]
    return asked


def _sent(reply: RecordDict) -> dict[str, Any]:
    """Describe a reply. The model's arrays are as the experiment says, so they get no shapes."""
    titles = {wire.ARRAYS: _MODEL, wire.MASKED: "masked values"}
    arrays = {titles.get(key, key): record for key, record in reply.array_records.items()}
    sizes = {
        key: sum(len(array.data) for array in record.values())
        for key, record in arrays.items()
        if record
    }
    if wire.SECURE in reply and wire.MASKED not in reply:
        sizes["keys, shares or signatures"] = len(wire.step_in(reply))
    return {
        "bytes": sizes,
        "shapes": {
            f"{key}/{name}": list(array.shape)
            for key, record in arrays.items()
            if key != _MODEL
            for name, array in record.items()
        },
        "numbers": {k: v for record in reply.metric_records.values() for k, v in record.items()},
    }
