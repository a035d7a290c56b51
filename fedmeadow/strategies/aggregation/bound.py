"""`train.max-update-norm`: a longer update is shortened (Sun et al., 2019)."""

import math
from dataclasses import replace

from fedmeadow.common.arrays import Role, dot
from fedmeadow.common.protocol.contribution import Contribution


def bounded(own: Contribution, bound: float) -> tuple[Contribution, float]:
    """Also its norm before, over the trainable arrays. BatchNorm's statistics shrink with them."""
    delta = own.delta
    flat = (delta[name].reshape(-1) for name in delta.trainable)
    norm = math.sqrt(math.fsum(dot(one, one) for one in flat))
    if norm <= bound:
        return own, norm
    moving = delta.layout.select(delta.trained, Role.TRAINABLE, Role.STATISTIC)
    shorter = delta.changed({name: delta[name] * (bound / norm) for name in moving})
    return replace(own, delta=shorter), norm
