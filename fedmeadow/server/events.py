"""What a run reports while it goes. Events are plain JSON, so they can cross processes."""

from collections.abc import Callable
from typing import Any

from fedmeadow.common.errors import InputError, RunError, WorkerLostError, explain
from fedmeadow.common.text import list_failures, percent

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
            if "accuracy" in event:
                pieces.append(f"accuracy {percent(event['accuracy'])}")
            if event["failed"]:
                pieces.append(f"left out {list_failures(event['failures'])}")
            return "  ".join(pieces)
        case "scored":
            return f"round {event['round']}: accuracy {percent(event['accuracy'])}"
        case "stage":
            return f"after {event['name']}: accuracy {percent(event['accuracy'])}"
    return str(event["text"])


def ending(error: Exception) -> Event:
    kind = {InputError: "input", WorkerLostError: "worker"}.get(type(error), "run")
    return {"event": "end", "kind": kind, "error": explain(error)}


def raise_failure(end: Event) -> None:
    if "error" in end:
        kind = {"input": InputError, "worker": WorkerLostError}.get(end["kind"], RunError)
        raise kind(end["error"])
