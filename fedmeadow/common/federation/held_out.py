"""`evaluate.held-out`: training examples that are scored in place of the test set."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.federation.bundles import agreed, bundles_of
from fedmeadow.common.federation.clients import ClientRows
from fedmeadow.common.federation.pool import Pool
from fedmeadow.common.federation.splits import hold_out
from fedmeadow.common.seeds import derive_rng


def with_held_out(
    pool: Pool, clients: Mapping[str, ClientRows], experiment: Experiment, fewest: int
) -> dict[str, ClientRows]:
    """Return the clients, each with a share of its training rows in place of its test rows.

    The validation rows stay as they are, so a choice that is made here flatters no score on them.
    A site, real or simulated, holds out the `fewest` groups of a class at least, or none.
    """
    bundles = bundles_of(pool, experiment.data, 0)
    is_held = np.zeros(len(bundles), bool)
    for name, rows in clients.items():
        rng = derive_rng(experiment.seed, "held out", name)
        _, held = hold_out(rows.train, experiment.evaluate.held_out, rng, bundles[rows.train])
        is_held[_without_small_classes(pool, held, bundles, fewest)] = True
    everyone = np.concatenate([rows.train for rows in clients.values()])
    is_held[everyone] = agreed(is_held[everyone], bundles[everyone], everyone)
    divided = {}
    for name, rows in clients.items():
        is_tested = is_held[rows.train]
        divided[name] = replace(rows, train=rows.train[~is_tested], test=rows.train[is_tested])
    return divided


def _without_small_classes(pool: Pool, held: Array, bundles: Array, fewest: int) -> Array:
    """Return the rows that stay held out, once each class with too few groups has gone back.

    A class's sums with and without these rows differ by just their patients. That holds even for
    two models, since either's features can be turned back into its inputs.
    """
    while len(held):
        strata = pool.strata[held]
        by_group = np.unique([strata, pool.groups[held]], axis=1)[0]
        is_small = np.bincount(by_group)[strata] < fewest
        if not is_small.any():
            break
        # A patient goes back whole, which can leave another class too small.
        held = held[~np.isin(bundles[held], bundles[held[is_small]])]
    return held
