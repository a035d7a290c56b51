"""What a run reports while it goes. Events are plain JSON, so they can cross processes."""

from collections.abc import Callable
from typing import Any

from fedmeadow.common.errors import InputError, RunError, WorkerLostError, explain
from fedmeadow.common.text import list_failures, percent, some

Event = dict[str, Any]  # "event" is one of: note, start, round, scored, stage, end
Report = Callable[[Event], None]
# What TensorBoard and MLflow get of an event.
SCALARS = (
    *("train_loss", "seconds", "bytes_up", "bytes_down", "accuracy", "balanced_accuracy"),
    *(
        "validation_accuracy",
        "validation_balanced_accuracy",
        "validation_auroc",
        "validation_auprc",
    ),
)


def describe(event: Event) -> str:
    match event["event"]:
        case "start":
            resumed = f", resuming after round {event['done']}" if event["done"] else ""
            examples = f"{event['samples']:,} examples, " if event["samples"] else ""
            return (
                f"{event['method']}: {event['clients']:,} clients, {examples}"
                f"{event['device']} in {event['precision']}{resumed}. Writing to {event['out']}"
            )
        case "round":
            pieces = [f"round {event['round']}/{event['rounds']}", f"{event['seconds']:.1f} s"]
            if event["train_loss"] is not None:
                pieces.append(f"loss {event['train_loss']:.3f}")
            if {"accuracy", "validation_accuracy", "partial"} & event.keys():
                pieces.append(_accuracy(event))
            if event["failed"]:
                pieces.append(f"left out {list_failures(event['failures'])}")
            return "  ".join(pieces)
        case "scored":
            return f"round {event['round']}: {_accuracy(event)}"
        case "stage":
            return f"after {event['name']}: {_accuracy(event)}"
    return str(event["text"])


def _accuracy(event: Event) -> str:
    covered = f" without {some(event['unscored'])}" if "unscored" in event else ""
    scores = event.get("partial", event)
    pieces = []
    split = "validation_" * (scores.get("accuracy") is None and "validation_accuracy" in scores)
    for key in (*event.get("shown", ()), "accuracy"):
        own = key if key.startswith("validation_") else split + key
        if own in scores or key == "accuracy":
            pieces.append(f"{own.replace('_', ' ')} {percent(scores.get(own))}")
    return "  ".join(dict.fromkeys(pieces)) + covered


def ending(error: Exception) -> Event:
    kind = {InputError: "input", WorkerLostError: "worker"}.get(type(error), "run")
    return {"event": "end", "kind": kind, "error": explain(error)}


def raise_failure(end: Event) -> None:
    if "error" in end:
        kind = {"input": InputError, "worker": WorkerLostError}.get(end["kind"], RunError)
        raise kind(end["error"])
