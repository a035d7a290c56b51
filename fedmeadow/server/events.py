"""What a run reports while it goes. Events are plain JSON, so they can cross processes."""

from collections.abc import Callable
from typing import Any

from fedmeadow.common.errors import InputError, RunError, WorkerLostError, explain
from fedmeadow.common.text import list_failures, percent, some

Event = dict[str, Any]  # "event" is one of: note, start, round, scored, stage, end
Report = Callable[[Event], None]


def describe(event: Event) -> str:
    match event["event"]:
        case "start":
            resumed = f", resuming after round {event['done']}" if event["done"] else ""
            return (
                f"{event['method']}: {event['clients']:,} clients, {event['samples']:,} examples, "
                f"{event['device']} in {event['precision']}{resumed}. Writing to {event['out']}"
            )
        case "round":
            pieces = [f"round {event['round']}/{event['rounds']}", f"{event['seconds']:.1f} s"]
            if event["train_loss"] is not None:
                pieces.append(f"loss {event['train_loss']:.3f}")
            if "accuracy" in event or "partial" in event:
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
    return f"accuracy {percent(event.get('partial', event).get('accuracy'))}{covered}"


def ending(error: Exception) -> Event:
    kind = {InputError: "input", WorkerLostError: "worker"}.get(type(error), "run")
    return {"event": "end", "kind": kind, "error": explain(error)}


def raise_failure(end: Event) -> None:
    if "error" in end:
        kind = {"input": InputError, "worker": WorkerLostError}.get(end["kind"], RunError)
        raise kind(end["error"])
