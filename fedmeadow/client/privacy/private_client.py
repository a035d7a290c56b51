"""A client under `privacy.epsilon`. What it sends of its training data is entered in its ledger."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from fedmeadow.client.numpy_client import MeadowClient
from fedmeadow.client.state import StorageError
from fedmeadow.client.training.node_sum import NodeSum
from fedmeadow.common.arrays import Array, Arrays, Role, digest_of, nest, unnest
from fedmeadow.common.config.privacy_table import Privacy
from fedmeadow.common.errors import PrivacyError, explain
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.notices import tell
from fedmeadow.common.privacy.accountant import Gaussian
from fedmeadow.common.privacy.budget import CENTRE, MOMENTS, ROUND, Budget, noise_share
from fedmeadow.common.privacy.clipping import clipped, probes_for, require_separate
from fedmeadow.common.privacy.ledger import SIMULATION, PrivacyLedger
from fedmeadow.common.protocol.contribution import Contribution, Delta
from fedmeadow.common.protocol.messages import (
    EvaluateReply,
    QueryReply,
    QueryRequest,
    ReleaseReply,
    ReleaseRequest,
    Request,
    TrainReply,
    TrainRequest,
)
from fedmeadow.common.training.dp_sgd import train_privately
from fedmeadow.common.training.loop import Trainer, train
from fedmeadow.common.training.plan import Plan, Trained
from fedmeadow.strategies.components.heads.private_head import bounded_sums, noisy_answer
from fedmeadow.strategies.support import check_private_methods


class PrivateClient(MeadowClient):
    """A client that works out its noise from the experiment alone. No request has a say in that."""

    def train(
        self, request: TrainRequest, trainer: Trainer | None = None, total: NodeSum | None = None
    ) -> TrainReply:
        """Train with noise. Only the weights leave, and with the unit "example" a noisy size."""
        experiment = self._worker.experiment
        budget = self._ledger.budget
        if total or request.evaluate_first or not budget.turns:
            raise PrivacyError("A run with privacy.epsilon makes no such request.")
        if request.state_version and ROUND not in self._ledger.account().spent:
            raise StorageError(f"Its privacy ledger in {self._ledger.folder} is lost. Restore it.")
        clip = experiment.privacy.clip
        model = self._model(request)
        layout = model.layout(request.model)
        if budget.unit == "example":
            if model.backbone_is_frozen:  # it then sees whole batches, and not each example alone
                require_separate(model)
            size = self._size()
            batches = math.ceil(size / experiment.train.batch_size)
            mechanism = budget.round(batches, experiment.train.epochs, self._worker.declared)
            share = 1.0
            trainer = partial(self._dp_sgd, mechanism, size)
        else:
            mechanism = budget.round()
            share = self._noise_share
            size = 1
            trainer = partial(_with_frozen_norm, trainer or train)

        def update() -> Arrays:
            delta = MeadowClient.train(self, request, trainer).contribution.delta
            # Buffers have no noise, so they go back as they came.
            unmoved = {name: request.model[name] for name in delta}
            if budget.unit == "example":
                return unmoved | layout.select(delta.trained, Role.TRAINABLE)
            return unmoved | clipped(delta, clip, share * mechanism.noise_multiplier * clip)

        trained = self._spend(ROUND, mechanism, share, request, update)
        delta = Delta(trained, request.model, layout)
        return TrainReply(Contribution(self._data.name, delta, samples=size, weight=size))

    def answer(self, request: QueryRequest) -> QueryReply:
        """Return the noisy sums for one of the private head's two questions."""
        question = request.question
        budget = self._ledger.budget
        share = self._noise_share
        if question not in (CENTRE, MOMENTS) or not budget.heads:
            raise PrivacyError("A run with privacy.epsilon asks no such question.")
        mechanism = budget.question(question)

        def noisy_sums() -> Arrays:
            labels = self._worker.pool.labels[self._data.rows("train")]
            classes = len(self._worker.spec.classes)
            given = unnest("lda/", request.payloads)
            groups = self._groups if budget.unit == "example" else np.zeros(len(labels), int)
            sums = bounded_sums(question, self._features(request), labels, classes, given, groups)
            return noisy_answer(sums, share * mechanism.noise_multiplier)

        return QueryReply(self._spend(question, mechanism, share, request, noisy_sums))

    def score(self, request: Request) -> EvaluateReply:
        """Score a model on a simulation's examples, which are public. A real site refuses."""
        if self._worker.real:
            raise PrivacyError("With privacy.epsilon, a site keeps its scores to itself.")
        return super().score(request)

    def release(self, request: ReleaseRequest) -> ReleaseReply:
        """Take the release. A site hides a failure, since one example can cause it."""
        try:
            return super().release(request)
        except Exception as error:
            if not self._worker.real or isinstance(error, StorageError):
                raise
            tell(f"The released model is not stored, and the server is not told. {explain(error)}")
            return ReleaseReply({})

    @cached_property
    def _ledger(self) -> PrivacyLedger:
        experiment = self._worker.experiment
        folder = self._data.folder
        site = self._worker.site
        if site:
            return site.privacy_ledger(experiment, folder.name)
        return PrivacyLedger(folder, SIMULATION, Budget.of(experiment))

    @property
    def _groups(self) -> Array:
        """The group of each training example."""
        groups: Array = self._worker.pool.groups[self._data.rows("train")]
        return groups

    def _size(self) -> int:
        """Return the number of units that sets the batches and weighs the update."""
        if not self._worker.declared:
            return len(self._data.rows("train"))
        try:
            return self._ledger.noisy_size(len(np.unique(self._groups)))
        except OSError as error:
            raise StorageError(f"Cannot write to {self._ledger.folder}: {error}.") from None

    @property
    def _noise_share(self) -> float:
        if self._worker.experiment.privacy.server_adds_noise:
            return 0.0
        site = self._worker.site
        if site and site.max_epsilon and not site.identity:
            return 1.0  # the server may have made up the peers that are to add the rest
        return noise_share(self._data.least_summed)

    def _spend(
        self, kind: str, each: Gaussian, share: float, request: Request, make: Callable[[], Arrays]
    ) -> Arrays:
        real = self._worker.site is not None
        check_private_methods(json.loads(request.parts), self._ledger.budget.unit, real)
        # A share of the noise is never sent twice: two sums with and without it would lay it bare.
        keep = None if 0 < share < 1 else self._data.folder
        arrays = nest("model/", request.model) | request.payloads
        asked = digest_of(arrays, request.variant, request.parts, str(request.round))
        try:
            return self._ledger.spend(kind, each, asked, make, keep)
        except OSError as error:
            raise StorageError(f"Cannot write to {self._ledger.folder}: {error}.") from None

    def _dp_sgd(
        self, mechanism: Gaussian, size: int, model: Classifier, examples: Examples, plan: Plan
    ) -> Trained:
        clip = self._worker.experiment.privacy.clip
        if not self._worker.declared:  # its batches were laid out for single examples
            examples = replace(examples, groups=None)
        return train_privately(mechanism, clip, model, examples, plan, size)

    def _features(self, request: QueryRequest) -> Array:
        model = self._model(request)
        require_separate(model)
        if not len(self._data.rows("train")):  # such a client must not fail, which would show it
            return model.extract(probes_for(model))[:0].cpu().numpy()
        features = self._worker.features.of(model, request.model)
        return features.of([self._data.name], "train").cpu().numpy()


def client_type(privacy: Privacy) -> type[MeadowClient]:
    """Return the class of the client that runs under these settings."""
    return PrivateClient if privacy.epsilon else MeadowClient


def _with_frozen_norm(
    trainer: Trainer, model: Classifier, examples: Examples, plan: Plan
) -> Trained:
    plan.settings = plan.settings.changed(freeze_norm=True)
    return trainer(model, examples, plan)
