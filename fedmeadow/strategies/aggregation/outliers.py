"""Which clients' updates lie far from the others', in one round."""

from collections.abc import Mapping
from statistics import median
from typing import Any

LOG = "updates"  # its key in a round's line of metrics
FAR = 2.0  # times the median client's distance
_FEWEST = 3  # of two, neither is the odd one


def describe_updates(
    distances: Mapping[str, float], norms: Mapping[str, float], bound: float
) -> dict[str, Any]:
    """`distances` are from a robust rule's result. Without such a rule, the `norms` serve."""
    said: dict[str, Any] = {}
    if norms:
        clipped = sum(norm > bound for norm in norms.values())
        said |= {"median_norm": median(norms.values()), "shortened": clipped}
    spans = distances or norms
    if len(spans) >= _FEWEST and (usual := median(spans.values())) > 0:
        far = {name: own / usual for name, own in sorted(spans.items()) if own > FAR * usual}
        said |= {"far": far}
    return said
