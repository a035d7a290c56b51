"""The earlier stages of a convolutional backbone, which a head may read beside its features.

A stage is a run of layers whose maps have one size. It is read where the last convolution takes a
map of that size, which in a ResNet is the output of the stage's last block.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.nn import functional as F

from fedmeadow.common.arrays import Array

# A client's statistics grow with the square of the features, so the stages add no more than this.
MOST_FEATURES = 1536
_COLOURS = 3  # a map with no more channels is taken for the image itself
_NARROW = 128  # channels; such a stage is averaged over each quarter, and not over the whole map


class Stage(BaseModel, frozen=True):
    """A map inside a backbone.

    Attributes:
        layer: The name of the convolution that takes it.
        side: Its height, since a module may call that convolution on several maps.
        channels: The number of its channels.
        grid: The cells along each of its sides, over which it is averaged.
    """

    layer: str
    side: int
    channels: int = Field(ge=1)
    grid: int = Field(ge=1, le=2)

    @property
    def width(self) -> int:
        """The number of its features."""
        return self.channels * self.grid**2


_STAGES = TypeAdapter(tuple[Stage, ...])


def stages_to_array(stages: tuple[Stage, ...]) -> Array:
    """Return the stages as the bytes of their JSON, so that they travel with a model's arrays."""
    return np.frombuffer(_STAGES.dump_json(stages), np.uint8).copy()


def stages_from_array(array: Array) -> tuple[Stage, ...]:
    """Return the stages in such an array, or raise RuntimeError as any unfit array does."""
    try:
        return _STAGES.validate_json(array.tobytes())
    except ValidationError:
        raise RuntimeError("its list of stages is not valid") from None


@torch.no_grad()
def find_stages(backbone: nn.Module, inputs: Tensor) -> tuple[Stage, ...]:
    """Return the stages before the last, by one pass over these inputs. There may be none.

    The latest come first, and those that would exceed `MOST_FEATURES` are left out.
    """
    taken: list[Stage] = []

    def keep(name: str, _layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        if given and given[0].ndim == 4 and len(given[0]) == len(inputs):
            _, channels, side, _ = given[0].shape
            grid = 2 if channels <= _NARROW else 1
            taken.append(Stage(layer=name, side=side, channels=channels, grid=grid))

    with ExitStack() as hooks:
        for name, layer in backbone.named_modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(partial(keep, name)))
        backbone.eval()(inputs)
    learnt = [stage for stage in taken if stage.channels > _COLOURS]
    by_side = {stage.side: stage for stage in learnt if stage.side > 1}
    # The features are those of the last size. Only if one convolution alone takes that size, its
    # input is still what the stage before has made.
    if learnt and Counter(stage.side for stage in learnt)[learnt[-1].side] > 1:
        by_side.pop(learnt[-1].side, None)
    stages: list[Stage] = []
    for side in sorted(by_side):
        if sum(stage.width for stage in stages) + by_side[side].width <= MOST_FEATURES:
            stages.append(by_side[side])
    return tuple(stages)


def read_stages(backbone: nn.Module, stages: Sequence[Stage], inputs: Tensor) -> Tensor:
    """Return the backbone's features of these inputs, followed by those of each stage."""
    averages: dict[int, Tensor] = {}

    def keep(place: int, _layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        if given[0].shape[2] == stages[place].side:
            averages[place] = F.adaptive_avg_pool2d(given[0], stages[place].grid).flatten(1)

    layers = dict(backbone.named_modules())
    with ExitStack() as hooks:
        for place, stage in enumerate(stages):
            hooks.enter_context(layers[stage.layer].register_forward_pre_hook(partial(keep, place)))
        features = backbone(inputs)
    return torch.cat([features, *(averages[place] for place in range(len(stages)))], 1)
