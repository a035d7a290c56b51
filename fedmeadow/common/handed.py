"""Objects that a Python program has handed over, under names that an experiment can hold.

Nothing is pickled, so only this process can find them.
"""

import copy
import re
import zlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

_objects: dict[str, object] = {}


def __getattr__(name: str) -> object:
    if name not in _objects:
        raise AttributeError(f"'{name}' was an object of another process. Hand it over again")
    return _objects[name]


def hand_over(name: str, thing: object) -> str:
    """Its name, as `package.module:name`."""
    _objects[name := re.sub(r"\W", "_", name)] = thing
    return f"{__name__}:{name}"


def hand_over_model(module: "nn.Module") -> str:
    """The name of a factory of copies. It follows the weights, which a run starts from."""
    import torch

    kept = copy.deepcopy(module).cpu()
    mark = zlib.crc32(repr(module).encode())
    for tensor in kept.state_dict().values():
        if not torch.nn.parameter.is_lazy(tensor):
            mark = zlib.crc32(tensor.float().numpy().tobytes(), mark)
    return hand_over(f"{type(module).__name__}_{mark:08x}", lambda **_: copy.deepcopy(kept))
