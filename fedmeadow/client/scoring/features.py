"""A backbone's features of the clients' examples, which are kept for as long as it may return.

It is a cache. What it lacks is computed in the same passes, and so has the same bits.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedmeadow.common.arrays import Arrays, digest_of, without
from fedmeadow.common.cache_folder import FEATURES_VARIABLE
from fedmeadow.common.federation.federation import Federation
from fedmeadow.common.models.classifier import HEAD, OFFSET, POWER, STAGES, Classifier
from fedmeadow.common.models.examples import Examples, Stream
from fedmeadow.common.models.heads import FrameHead
from fedmeadow.common.models.outputs import require_finite
from fedmeadow.common.models.stages import Stage, find_stages
from fedmeadow.common.site_names import folder_name

KEPT_BYTES = 1 << 30  # of features, in one process
_KEPT_BACKBONES = 4
_AFTER_THE_BACKBONE = (HEAD, POWER, OFFSET, STAGES)

Clients = tuple[str, ...]


@dataclass(eq=False)
class _Backbone:
    """The features that one backbone has given, by client and split."""

    digest: str
    model: Arrays  # in which it last arrived
    stages: tuple[Stage, ...]  # whose features follow its own
    folder: Path | None  # where the workers of one machine leave them for each other
    features: dict[tuple[str, str], Tensor] = field(default_factory=dict)
    size: int = 0


class FeatureCache:
    """The features of the last few backbones, up to `KEPT_BYTES`.

    Args:
        federation: The clients.
        examples: Returns some clients' examples of a split as one set, on the device.
        start: What tells this start of a run from all others.
        expects_stages: Whether a finish will read earlier stages. Those are then kept from the
            first pass on, which spares the finish a second.
    """

    def __init__(
        self,
        federation: Federation,
        examples: Callable[[Clients, str], Examples],
        start: str,
        expects_stages: bool,
    ) -> None:
        self.federation = federation
        self.examples = examples
        self._folder = _shared_folder(start)
        self._expects_stages = expects_stages
        self._found_stages: dict[str, tuple[Stage, ...]] = {}  # by the model's label
        self._recent: list[_Backbone] = []  # the latest first

    def of(self, model: Classifier, arrays: Arrays, keep: bool = True) -> "Features":
        """Return the features of a model whose backbone holds these arrays, and goes on doing so.

        Without `keep`, none is looked up or kept, which spares the digest of the arrays.
        """
        return Features(self, model, self._backbone(model, arrays) if keep else None)

    def keep(self, backbone: _Backbone, client: str, split: str, features: Tensor) -> bool:
        """Keep features if there is room, and return whether there was.

        Only other backbones make room. Rounds go through the clients in turn, so the features that
        have waited longest are the next to be needed.
        """
        while sum(known.size for known in self._recent) + features.nbytes > KEPT_BYTES:
            if self._recent[-1] is backbone:
                return False
            self._forget_oldest()
        backbone.features[client, split] = features
        backbone.size += features.nbytes
        return True

    def _backbone(self, model: Classifier, arrays: Arrays) -> _Backbone:
        if self._recent and self._recent[0].model is arrays:  # the clients of a pack share them
            return self._recent[0]
        weights = without(_AFTER_THE_BACKBONE, arrays)
        stages = model.earlier_stages or self._expected_stages(model)
        alike = [known for known in self._recent if known.stages == stages]
        found = None
        if model.backbone_is_frozen:  # its arrays travel once, so the very same ones return
            found = next((known for known in alike if _holds(known.model, weights)), None)
        if not found:
            digest = digest_of(weights, model.spec.label, repr(stages))
            folder = self._folder / digest if self._folder else None
            found = next((known for known in alike if known.digest == digest), None)
            found = found or _Backbone(digest, arrays, stages, folder)
        found.model = arrays
        self._recent = [found, *(known for known in self._recent if known is not found)]
        if len(self._recent) > _KEPT_BACKBONES:
            self._forget_oldest()
        return found

    def _expected_stages(self, model: Classifier) -> tuple[Stage, ...]:
        label = model.spec.label
        if self._expects_stages and label not in self._found_stages:
            probes = model.inputs.probes().to(_head_weights(model).device)
            self._found_stages[label] = find_stages(model.backbone, model.preprocessing(probes))
        return self._found_stages.get(label, ())

    def _forget_oldest(self) -> None:
        folder = self._recent.pop().folder
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


class Features:
    """What one model makes of the clients' examples."""

    def __init__(self, cache: FeatureCache, model: Classifier, kept: _Backbone | None) -> None:
        self.model = model
        self._cache = cache
        self._kept = kept
        self._device = _head_weights(model).device
        self._width = feature_width(model)

    def of(self, clients: Sequence[str], split: str) -> Tensor:
        """Return the features of these clients' examples, in order. There must be some."""
        return torch.cat([self._of_group(group, split) for group in self._groups(clients, split)])

    @torch.no_grad()
    def logits(self, clients: Sequence[str], split: str) -> Tensor:
        """Return the logits of these clients' examples on the CPU, or raise NotFiniteError."""
        groups = self._groups(clients, split)
        if not groups:
            return torch.zeros(0, self.model.task.outputs)
        self.model.head.eval()
        logits = [self.model.classify(self._of_group(group, split)) for group in groups]
        return require_finite(torch.cat(logits).cpu())

    def _groups(self, clients: Sequence[str], split: str) -> list[Clients]:
        """Return those of the clients that have examples, in the groups that share their batches.

        A batch's size changes the last bits of its outputs. On a CPU those must not depend on who
        else is in a pack, so each client passes alone, as it would at its own site. A GPU makes no
        such promise, and would idle on small batches.
        """
        holders = tuple(client for client in clients if self._size(client, split))
        if self._device.type == "cpu":
            return [(client,) for client in holders]
        return [holders] if holders else []

    def _of_group(self, group: Clients, split: str) -> Tensor:
        backbone = self._kept
        if not backbone:
            return self.model.extract(self._cache.examples(group, split).inputs)
        recalled = {client: self._recall(backbone, client, split) for client in group}
        known = {client: features for client, features in recalled.items() if features is not None}
        missing = tuple(client for client in group if client not in known)
        if missing:
            sizes = [self._size(client, split) for client in missing]
            inputs = self._cache.examples(missing, split).inputs
            extracted = _extract_with(self.model, backbone.stages, inputs)
            known.update(zip(missing, extracted.split(sizes), strict=True))
        for client in missing:
            if self._cache.keep(backbone, client, split, known[client]) and backbone.folder:
                _share(_file(backbone.folder, client, split), known[client])
        return torch.cat([known[client] for client in group])[:, : self._width].contiguous()

    def _size(self, client: str, split: str) -> int:
        return len(getattr(self._cache.federation.clients[client], split))

    def _recall(self, backbone: _Backbone, client: str, split: str) -> Tensor | None:
        if (client, split) in backbone.features or not backbone.folder:
            return backbone.features.get((client, split))
        try:
            shared = np.load(_file(backbone.folder, client, split))
        except OSError:
            return None
        features = torch.from_numpy(shared).to(self._device)
        self._cache.keep(backbone, client, split, features)
        return features


def feature_width(model: Classifier) -> int:
    """Return how many features the model's head reads."""
    return _head_weights(model).shape[-1]


def _head_weights(model: Classifier) -> Tensor:
    """Return the weights of the head's first layer."""
    first = model.head.inner if isinstance(model.head, FrameHead) else model.head
    return cast(Tensor, first.weight)


def _extract_with(model: Classifier, stages: tuple[Stage, ...], inputs: Tensor | Stream) -> Tensor:
    usual_stages = model.earlier_stages
    model.earlier_stages = stages
    try:
        return model.extract(inputs)
    finally:
        model.earlier_stages = usual_stages


def _holds(model: Arrays, weights: Arrays) -> bool:
    held = without(_AFTER_THE_BACKBONE, model)
    return held.keys() == weights.keys() and all(held[name] is weights[name] for name in weights)


def _shared_folder(start: str) -> Path | None:
    """Return this start's folder, if the engine has several workers, and empty the earlier ones."""
    root = os.environ.get(FEATURES_VARIABLE)
    if not root:
        return None
    folder = Path(root) / folder_name(start)
    for earlier in Path(root).glob("*"):
        if earlier != folder:
            shutil.rmtree(earlier, ignore_errors=True)
    return folder


def _file(folder: Path, client: str, split: str) -> Path:
    return folder / f"{split}-{folder_name(client)}.npy"


def _share(file: Path, features: Tensor) -> None:
    """A file gets its name only when it is whole. On a full disk, others compute it again."""
    partial = file.with_name(f"{os.getpid()}.npy")
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(partial, features.cpu().numpy())
        partial.replace(file)
