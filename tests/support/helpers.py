"""Small models, clients and runs that many tests share."""

import json
from contextlib import closing
from functools import partial
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from PIL import Image
from safetensors.numpy import load_file
from torch import nn

from fedmeadow import api
from fedmeadow.common.arrays import Layout
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import Train
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.contribution import Contribution, Delta
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import Plan
from fedmeadow.server.grids.inline import InlineGrid
from fedmeadow.server.store.checkpoint import Checkpoint
from fedmeadow.strategies.aggregation.aggregator import Aggregation
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.views import Local
from fedmeadow.strategies.experiment import make_experiment
from fedmeadow.strategies.registry import METHODS, make_part
from fedmeadow.strategies.rounds.context import RoundContext, ServerState, compose
from fedmeadow.strategies.rounds.training import TrainingRound

QUICK = {
    "rounds": 3,
    "model.name": "helpers:mlp",
    "data.image-size": 8,
    "partition.clients": 4,
    "partition.alpha": 0.5,
    "train.precision": "fp32",
    "train.device": "cpu",
    "ccvr.samples": 100,
    "fedloge.steps": 50,
    "fedetf.cycles": 1,
    "creff.features": 10,
    "creff.matching-steps": 5,
    "creff.epochs": 5,
    "distill.proxy": "generator",
    "distill.generator-steps": 1,
    "distill.batch-size": 8,
}
CLASS_METHODS = [name for name in METHODS if "single-label" in make_part(name, {}).declares.tasks]


def mlp(num_classes, in_channels):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64 * in_channels, 24), nn.ReLU(), nn.Linear(24, num_classes)
    )


def signed_features(num_classes, in_channels):
    return nn.Sequential(nn.Flatten(), nn.Linear(64 * in_channels, 24), nn.Linear(24, num_classes))


def ends_in_softmax(num_classes, in_channels):
    return mlp(num_classes, in_channels).append(nn.Softmax(1))


def quick_run(out, changes=None, **keywords):
    keywords = {"engine": "inline"} | keywords
    return repeatable(api.run(None, QUICK | (changes or {}), out=out, **keywords))


class AnyNumber(float):
    """Unlike `ANY`, it leaves a summary valid, so that it can still be printed."""

    __hash__ = None

    def __eq__(self, other):
        return True


def repeatable(summary):
    """The summary, equal to any other that differs only in time and memory."""
    measured = {"seconds": AnyNumber(), "peak_memory_bytes": AnyNumber()}
    phases = {name: phase | measured for name, phase in summary["cost"]["phases"].items()}
    cost = summary["cost"] | measured | {"phases": phases}
    return summary | {"cost": cost, "checksum": AnyNumber()}


def at_any_cost(summary):
    return summary | {"cost": ANY, "checksum": ANY}


def as_flags(settings):
    return [flag for key, value in settings.items() for flag in ("--set", f"{key}={value}")]


def weights(folder):
    return load_file(folder / "model.safetensors")


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name, strict=True)


def assert_close(first, second, atol=1e-6):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=atol, rtol=0, err_msg=name)


def tiny_model(architecture="helpers:mlp", size=8, classes=3, channels=1, device="cpu"):
    names = tuple(map(str, range(classes)))
    spec = ModelSpec(architecture=architecture, classes=names, channels=channels, image_size=size)
    return build_model(spec, device=torch.device(device))


def random_examples(count, size=8, classes=3, channels=1, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    shape = (count, size, size, channels)
    images = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    labels = torch.randint(classes, (count,), generator=generator)
    return Examples(images.to(device), labels.to(device))


def plain_plan(**settings):
    """One full-batch step without momentum, unless `settings` say otherwise."""
    defaults = {"batch_size": 10_000, "lr": 0.1, "momentum": 0.0, "precision": "fp32"}
    return Plan(Train(**defaults | settings), seed=0)


def part(name, **options):
    return make_part(name, {key.replace("_", "-"): value for key, value in options.items()})


def train_with(method, model, examples, plan=None, **view):
    """One part's client half, without Flower. Returns its view and what training reported."""
    local = Local(model, examples, plan or plain_plan(), len(model.spec.classes), **view)
    return local, method.train(local, partial(train, model, examples, local.plan))


def descend(parameters, loss, steps=3):
    """Plain gradient descent by autograd, at `plain_plan`'s rate."""
    parameters = list(parameters)
    for _ in range(steps):
        gradients = torch.autograd.grad(loss(), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.data -= 0.1 * gradient


def only(prefix, arrays):
    return {name: array for name, array in arrays.items() if name.startswith(prefix)}


def checkpoint(folder):
    return Checkpoint.load(folder / "checkpoint" / "state.safetensors")


def private_state(folder, client):
    return load_file(
        folder / "clients" / client / f"state-{checkpoint(folder).accepted[client]}.safetensors"
    )


def stop_after(number):
    def report(event):
        if event.get("round") == number:
            raise KeyboardInterrupt

    return report


def interrupted(out, changes, number=3):
    with pytest.raises(KeyboardInterrupt):
        quick_run(out, changes, report=stop_after(number))
    return out


def federation_of(changes):
    return build_federation(make_experiment(read_tables(None, QUICK | changes)))


def federation_info(changes, spec, clients="abc"):
    experiment = make_experiment(read_tables(None, QUICK | changes))
    return FederationInfo(experiment, spec, dict.fromkeys(clients, 1.0))


def scripted_grid(script, nodes, evaluates=True):
    """Stock clients. `script(number, arrays, round)` returns (arrays, examples, metrics)."""
    app = ClientApp()

    @app.train()
    def fit(message, context):
        arrays, examples, numbers = script(
            context.node_config["partition-id"],
            wire.from_record(message.content["arrays"]),
            message.content["config"]["server-round"],
        )
        record = MetricRecord({"num-examples": examples, **numbers})
        content = RecordDict({"arrays": wire.to_record(arrays), "metrics": record})
        return Message(content, reply_to=message)

    def evaluate(message, context):
        number = context.node_config["partition-id"]
        record = MetricRecord({"num-examples": number + 1, "score": float(number)})
        return Message(RecordDict({"metrics": record}), reply_to=message)

    if evaluates:
        app.evaluate()(evaluate)
    return InlineGrid(app, nodes)


def aggregate(parts, updates, population=None, model=None):
    """One round, by client name: (move, metrics) with the move as a vector or named arrays.

    Returns the model's move, in the same form, and the parts' logs.
    """
    named = {k: move if isinstance(move, dict) else {"w": move} for k, (move, _) in updates.items()}
    model = model or {key: np.zeros(np.shape(a)) for key, a in next(iter(named.values())).items()}
    with closing(Aggregation(parts, model, 1, population or len(updates))) as aggregation:
        for name, (_, numbers) in updates.items():
            reply = {key: np.asarray(model[key] + move) for key, move in named[name].items()}
            aggregation.add(contribution(name, reply, model, numbers.get("samples", 1), numbers))
        result, logs = aggregation.result()
    return result["w"] if list(result) == ["w"] else result, logs


def contribution(client, trained, origin, samples=1, metrics=None, statistics=None):
    delta = Delta(trained, origin, Layout.guess(origin))
    return Contribution(client, delta, samples, samples, statistics or {}, metrics or {})


def first_round(parts, grid, model):
    """The new model, and the round's `TrainResult`."""
    context = RoundContext(compose(parts, 0), grid)
    state, result = context.channels.run.carry(TrainingRound(context, ServerState(0, model)))
    return state.model, result


def write_class_folders(root, counts, size=8):
    """Class number k's images are all about 60 * k bright."""
    rng = np.random.default_rng(int(root.name == "test"))
    for number, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(20, size=(size, size), dtype=np.uint8) + 60 * number
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root
