"""The totals that the server takes before round 1. A resumed run brings them along."""

from fedmeadow.common.privacy.modes import Need, require
from fedmeadow.common.protocol.handshake import ClassCounts
from fedmeadow.server.grids.packing import PackingGrid
from fedmeadow.strategies.rounds.census import agree_on_units, count_unit_sums, pool_counts
from fedmeadow.strategies.rounds.context import RoundContext


def take_census(
    clients: PackingGrid, pooled: ClassCounts | None, units: tuple[float, float] | None
) -> None:
    """Give the clients' Grid their `pooled` counts and the target's `units`, where it needs them.

    They are asked for only if they are not given: a second total without some site would give that
    site's own away.
    """
    federation = clients.federation()
    privacy = federation.experiment.privacy
    context = RoundContext([], clients, timeout=clients.deadline)
    if privacy.pools_counts:
        clients.pool_counts(pooled or pool_counts(context))
    if not count_unit_sums(federation.task):
        return
    require(
        privacy,
        Need.EXACT_TOTALS,
        f'data.task = "{federation.task.name}" cannot be used with privacy.epsilon: the centre and '
        "the scale of its target would leave the clients with no noise.",
    )
    clients.set_units(units or agree_on_units(context))
