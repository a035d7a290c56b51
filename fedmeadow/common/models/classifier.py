"""Every model has one form: preprocessing, backbone, feature transform, head."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fedmeadow.common.arrays import Array, Arrays, Layout, Role, shapes_of, unnest
from fedmeadow.common.modalities.inputs import Inputs
from fedmeadow.common.models.examples import Examples, Stream
from fedmeadow.common.models.heads import head_for
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.models.stages import Stage, read_stages, stages_from_array
from fedmeadow.common.tasks.base import Task
from fedmeadow.common.tasks.decision import LIKELIEST

BACKBONE = "backbone."
HEAD = "head."
POWER = "power"
OFFSET = "offset"
STAGES = "stages"
_GPU_VALUES = 1 << 22  # of the inputs of one pass in evaluation


def tukey(features: Tensor, power: Tensor | float) -> Tensor:
    """Return the features after a ReLU and Tukey's power transform."""
    return features.relu().pow(power)


def to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    """Return copies of the tensors as arrays, which further training does not change."""
    dense = torch.contiguous_format
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=dense, non_blocking=tensor.is_cuda)
        for name, tensor in tensors.items()
    }
    cards = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
    if not cards:
        return {name: copy.numpy() for name, copy in copies.items()}
    for card in cards:  # once for all tensors; then out of the scarce page-locked memory
        torch.cuda.synchronize(card)
    return {name: copy.numpy().copy() for name, copy in copies.items()}


def to_tensors(
    arrays: Mapping[str, Array], device: torch.device | str = "cpu"
) -> dict[str, Tensor]:
    """Return copies of the arrays as tensors on the device."""
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}


def trainable(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of a module that are not frozen."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def module_layout(module: nn.Module, prefix: str = "") -> Layout:
    """Return the role of each of a module's arrays, under its name with `prefix` before it."""

    def role(tensor: Tensor) -> Role:
        if isinstance(tensor, nn.Parameter):
            return Role.TRAINABLE if tensor.requires_grad else Role.FROZEN
        return Role.STATISTIC if tensor.is_floating_point() else Role.COUNTER

    tensors = module.state_dict(prefix=prefix, keep_vars=True)
    return Layout({name: role(tensor) for name, tensor in tensors.items()})


def model_layout(backbone: Layout, arrays: Mapping[str, Array]) -> Layout:
    """Return the roles of a model's arrays. A method may replace the head, so they decide its."""
    head = unnest(HEAD, arrays)
    if "frame" in head:
        known = backbone | module_layout(head_for(head), HEAD)
    else:
        known = backbone | {HEAD + name: Role.TRAINABLE for name in head}
    return Layout({name: known.get(name, Role.STATISTIC) for name in arrays})


class Classifier(nn.Module):
    """A model of any modality and task: logits = head(T(backbone(inputs))) + offset.

    The arrays describe the model fully: T applies if they hold a `power`, the offset if they hold
    an `offset`, and the head's kind follows from its arrays' names. If they hold `stages`, the
    features of those follow the backbone's own.
    """

    spec: ModelSpec
    task: Task
    head_trained = True
    decision = LIKELIEST  # as its file has it
    backbone_is_frozen = False
    power: Tensor | None
    offset: Tensor | None
    stages: Tensor | None
    earlier_stages: tuple[Stage, ...] = ()  # what `stages` says

    def __init__(self, inputs: Inputs, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.inputs = inputs
        self.in_own_unit: Callable[[Tensor], Tensor] = nn.Identity().forward
        self.preprocessing = inputs.preprocessing()
        self.backbone = backbone
        self.head = head
        self.register_buffer(POWER, None)
        self.register_buffer(OFFSET, None)
        self.register_buffer(STAGES, None)
        # As it was built: a method that freezes a tensor for a while changes no layout.
        self.backbone_layout = module_layout(backbone, BACKBONE)
        for name in inputs.constants:
            self.backbone_layout[BACKBONE + name] = Role.FROZEN
        self.recordings: object = None  # the training loop's recorded steps
        self._linear_shape: tuple[int, ...] | None = None

    @classmethod
    def on_features(cls, head: nn.Module) -> Self:
        """Return a model that is a head alone, to train on feature vectors."""
        return cls(Inputs(), nn.Identity(), head)

    def tune(self, what: str, may_thaw: bool = False) -> Self:
        """Apply `model.tune`. A frozen backbone keeps its statistics, and drops nothing out.

        With `may_thaw`, a method may train what the model itself froze, so that travels too.
        """
        self.inputs.freeze(self.backbone, what == "head")
        if may_thaw and self.inputs.can_thaw:
            frozen = self.backbone_layout.select(self.backbone_layout, Role.FROZEN)
            self.backbone_layout.update(dict.fromkeys(frozen, Role.TRAINABLE))
        if what == "head":
            self.backbone.requires_grad_(False)
            self.backbone_is_frozen = True
            self.backbone_layout = Layout(dict.fromkeys(self.backbone_layout, Role.FROZEN))
        return self

    def layout(self, arrays: Mapping[str, Array]) -> Layout:
        """Return the roles of `arrays`, which describe this backbone with any head."""
        return model_layout(self.backbone_layout, arrays)

    def own_layout(self) -> Layout:
        """Return the roles of the arrays of its backbone and its present head."""
        return Layout(self.backbone_layout | module_layout(self.head, HEAD))

    def features(self, inputs: Tensor) -> Tensor:
        """Return the backbone's features of a batch of stored inputs."""
        if self.earlier_stages:
            return read_stages(self.backbone, self.earlier_stages, self.preprocessing(inputs))
        features: Tensor = self.backbone(self.preprocessing(inputs))
        return features

    def head_logits(self, features: Tensor) -> Tensor:
        """Return the head's outputs for these features, without the offset."""
        logits: Tensor = self.head(features if self.power is None else tukey(features, self.power))
        return logits

    def classify(self, features: Tensor) -> Tensor:
        """Return the logits of these features."""
        logits = self.head_logits(features)
        return logits if self.offset is None else logits + self.offset

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the logits, or the predictions where the target has a unit of its own."""
        return self.in_own_unit(self.classify(self.features(inputs)))

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return each class's probability. A softmax of the logits would overrate rare classes."""
        return self.task.probabilities(logits, self.decision)

    @torch.no_grad()
    def extract(self, inputs: Tensor | Stream) -> Tensor:
        """Return the features in evaluation mode and fp32, as the released model makes them."""
        self.eval()
        chunk = self.inputs.chunk
        if inputs.device.type == "cpu":  # a backbone with wide maps says how many fit the cache
            chunk = min(chunk, getattr(self.backbone, "cpu_chunk", chunk))
        else:  # small passes would leave a GPU idle, and it mostly has the memory for larger ones
            larger = max(chunk, min(8 * chunk, _GPU_VALUES // math.prod(inputs.shape[1:])))
            with suppress(torch.OutOfMemoryError):
                return self._features_in_passes(inputs, larger)
        return self._features_in_passes(inputs, chunk)

    def _features_in_passes(self, inputs: Tensor | Stream, chunk: int) -> Tensor:
        return torch.cat([self.features(batch) for batch in inputs.split(chunk)])

    def features_of(self, examples: Examples) -> Tensor:
        """Return what `extract` makes of the examples, with no forward pass if they keep that."""
        if examples.features:
            self.eval()
            return examples.features()
        return self.extract(examples.inputs)

    def mask(self, present: Tensor) -> None:
        """Never predict a class that is not `present`."""
        self.shift(present.float().log())

    def shift(self, offset: Tensor) -> None:
        """Add this to the offset of the logits."""
        self.offset = offset if self.offset is None else self.offset + offset

    def arrays(self) -> Arrays:
        """Return copies of all that describes the model's state."""
        return to_arrays(self.state_dict())

    def adopt(self, arrays: Mapping[str, Array]) -> Self:
        """Become the model that `arrays` describe."""
        device = next(self.head.parameters()).device
        head = unnest(HEAD, arrays)
        # A linear head that was made here stays, so that recorded steps stay valid.
        if not (self._linear_shape and self._linear_shape == shapes_of(head).get("weight")):
            self.head = head_for(head).to(device)
            self._linear_shape = shapes_of(head).get("weight")
        for name in (POWER, OFFSET):
            present = name in arrays
            setattr(self, name, torch.empty(arrays[name].shape, device=device) if present else None)
        self.earlier_stages = ()
        self.stages = None
        if STAGES in arrays:
            self.earlier_stages = stages_from_array(arrays[STAGES])
            self.stages = torch.empty(arrays[STAGES].shape, dtype=torch.uint8, device=device)
        views = {k: torch.from_numpy(np.require(a, None, ["C", "W"])) for k, a in arrays.items()}
        if device.type == "cuda":
            views = {name: view.to(device, non_blocking=True) for name, view in views.items()}
        self.load_state_dict(views)
        return self
