"""The one NumPyClient. Methods reach it as parts named in each message's config."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from fedmeadow.client.personal import receive_release
from fedmeadow.client.scoring import predict
from fedmeadow.client.state import PrivateState
from fedmeadow.client.worker import Site
from fedmeadow.common.arrays import Arrays, nest, unnest
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.protocol import wire
from fedmeadow.common.seeds import derive_seed
from fedmeadow.common.training.loop import EFFECTIVE_STEPS, TRAIN_LOSS, Plan, learning_rate, train
from fedmeadow.strategies.contract.part import Part, has_global_head, in_order, shared_arrays
from fedmeadow.strategies.contract.views import Local, Proceed, Release
from fedmeadow.strategies.registry import parts_from_json

# A NumPyClient trades bare lists, so the arrays' names travel under this key, both ways.
NAMES = "array-names"
Config = dict[str, Scalar]


def name_arrays(arrays: NDArrays, config: Mapping[str, Scalar]) -> tuple[Arrays, Arrays]:
    """The model, and the extras beside it."""
    model, extras = json.loads(str(config[NAMES]))
    return (
        dict(zip(model, arrays[: len(model)], strict=True)),
        dict(zip(extras, arrays[len(model) :], strict=True)),
    )


def list_arrays(model: Arrays, extras: Arrays) -> tuple[NDArrays, Config]:
    return [*model.values(), *extras.values()], {NAMES: json.dumps([list(model), list(extras)])}


class MeadowClient(NumPyClient):
    def __init__(self, site: Site) -> None:
        self._site = site
        self._worker = site.worker
        self._state = PrivateState(site.folder, site.name)
        if site.worker.real:
            self._state.hold_to(site.worker.pool.digest, site.worker.pool.arrangement)

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        local, halves = self._open(parameters, config, "train")
        parts = [part for part, _ in halves]
        if not len(local.examples):
            return parameters, 0, {NAMES: config[NAMES]}
        proceed: Proceed = partial(train, local.model, local.examples, local.plan)
        for part in reversed(in_order(parts)):
            proceed = partial(part.train, dict(halves)[part], proceed)
        trained = proceed()

        sent: Arrays = {}
        private: Arrays = {}
        for part, view in halves:
            sent |= nest(f"{part.name}/", view.sent)
            private |= nest(f"{part.name}/", view.private)
        if any(part.keeps_state for part in parts):
            self._state.save(int(config[wire.ROUND]), private, int(config[wire.STATE_VERSION]))
        arrays, results = list_arrays(shared_arrays(parts, local.model.arrays()), sent)
        results[TRAIN_LOSS] = float(trained.loss)
        results[EFFECTIVE_STEPS] = trained.effective_steps
        return arrays, len(local.examples), results | local.reported

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Config]:
        model = self._model(name_arrays(parameters, config)[0], config)
        outcomes = {split: predict(model, self._site.examples(split)) for split in wire.SPLITS}
        domains = len(self._worker.pool.domains)
        scores: Config = {}
        for split, outcome in outcomes.items():
            scores[f"{split}-{wire.CONFUSION}"] = outcome.confusion().to_json()
            tallies = outcome.by_domain(self._site.origins(split), domains)
            scores[f"{split}-{wire.BY_DOMAIN}"] = json.dumps(tallies)
        test = outcomes["test"]
        # Where they are undefined, they are weighted by no examples.
        loss, scores["accuracy"] = (
            test.losses.sum() / max(len(test.losses), 1),
            test.accuracy or 0.0,
        )
        return float(loss), len(test.labels), scores

    def answer(self, parameters: NDArrays, config: Config) -> Arrays:
        """One part's query."""
        _, [(part, view)] = self._open(parameters, config, "answer")
        return part.answer(str(config[wire.QUESTION]), view)

    def release(self, parameters: NDArrays, config: Config) -> Config:
        """Make this client's personal model, and say how it and the global one serve it."""
        model, extras = name_arrays(parameters, config)
        local, halves = self._open(parameters, config, "personalise")
        parts = [part for part, _ in halves]
        everything = model | unnest(wire.TRAINED, extras)
        release = Release(
            model,
            trained={name: everything[name] for name in json.loads(str(config[wire.TRAINED]))},
            pooled_counts=extras[wire.POOLED_COUNTS],
            has_global_head=has_global_head(parts, finished=True),
            balanced=any(part.balances for part in parts),
        )
        return {**receive_release(self._site, local, halves, release)}

    def _model(self, arrays: Arrays, config: Config) -> Classifier:
        model = self._worker.model(str(config.get(wire.MODEL, "")), arrays)
        if model.spec.width > (limit := self._worker.limits[self._site.name]):
            raise InputError(f"It runs no model wider than {limit:g}.")
        return model

    def _open(
        self, parameters: NDArrays, config: Config, purpose: str
    ) -> tuple[Local, list[tuple[Part, Local]]]:
        """This client, and each part with its own view of it."""
        experiment, number = self._worker.experiment, int(config.get(wire.ROUND, 0))
        arrays, extras = name_arrays(parameters, config)
        parts = parts_from_json(str(config.get(wire.PARTS, "{}")))
        stateful = any(part.keeps_state for part in parts)
        private = self._state.load(int(config[wire.STATE_VERSION])) if stateful else {}
        pooled = purpose == "train" and any(part.pools_data for part in parts)
        examples = self._worker.pooled if pooled else self._site.examples("train")
        # Personalisation starts afresh: the schedule's last rate may be next to nothing.
        scheduled = max(number, 1) if purpose == "train" else 1
        lr = learning_rate(experiment.train, scheduled, experiment.rounds)
        plan = Plan(
            experiment.train.changed(lr=lr),
            derive_seed(experiment.seed, purpose, number, self._site.name),
            augment=experiment.data.augment == "crop-flip",
        )
        classes = len(self._worker.spec.classes)
        local = Local(self._model(arrays, config), examples, plan, classes)
        views = [
            replace(local, received=unnest(own, extras), sent={}, private=unnest(own, private))
            for own in (f"{part.name}/" for part in parts)
        ]
        return local, list(zip(parts, views, strict=True))
