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
    """Return a round's log of its updates' lengths.

    The `distances` are from a robust rule's result. Without such a rule, the `norms` serve.
    """
    log: dict[str, Any] = {}
    if norms:
        log["median_norm"] = median(norms.values())
        log["shortened"] = sum(norm > bound for norm in norms.values())
    spans = dict(sorted((distances or norms).items()))
    usual = median(spans.values()) if len(spans) >= _FEWEST else 0
    if usual > 0:
        log["far"] = {name: span / usual for name, span in spans.items() if span > FAR * usual}
    return log
