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
    """Keep an object in this module, and return its name in the form `package.module:name`."""
    name = re.sub(r"\W", "_", name)
    _objects[name] = thing
    return f"{__name__}:{name}"


def hand_over_model(module: "nn.Module") -> str:
    """Keep a factory that copies the module, and return the factory's name.

    The name holds a checksum of the layers and the weights, since a run starts from those.
    """
    import torch

    kept = copy.deepcopy(module).cpu()
    checksum = zlib.crc32(repr(module).encode())
    for tensor in kept.state_dict().values():
        if not torch.nn.parameter.is_lazy(tensor):
            checksum = zlib.crc32(tensor.float().numpy().tobytes(), checksum)
    return hand_over(f"{type(module).__name__}_{checksum:08x}", lambda **_: copy.deepcopy(kept))
