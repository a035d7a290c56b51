"""A model's `Layout`, as its modules say."""

from collections.abc import Mapping

from torch import Tensor, nn

from fedmeadow.common.arrays import Array, Layout, Role, unnest
from fedmeadow.common.models.heads import HEAD, head_for


def module_layout(module: nn.Module, prefix: str = "") -> Layout:
    def role(tensor: Tensor) -> Role:
        if isinstance(tensor, nn.Parameter):
            return Role.TRAINABLE if tensor.requires_grad else Role.FROZEN
        return Role.STATISTIC if tensor.is_floating_point() else Role.COUNTER

    tensors = module.state_dict(prefix=prefix, keep_vars=True)
    return Layout({name: role(tensor) for name, tensor in tensors.items()})


def model_layout(backbone: Layout, arrays: Mapping[str, Array]) -> Layout:
    """A method may replace the head, so its roles follow from the arrays that describe it."""
    head = unnest(HEAD, arrays)
    if "frame" in head:
        known = backbone | module_layout(head_for(head), HEAD)
    else:
        known = backbone | {HEAD + name: Role.TRAINABLE for name in head}
    return Layout({name: known.get(name, Role.STATISTIC) for name in arrays})
