"""A federation without one of its sites, or without its test examples."""

from dataclasses import replace

import numpy as np

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.federation.federation import Federation


def without_site(federation: Federation, site: str) -> Federation:
    """The other sites keep the splits that they have with it."""
    if not site:
        return federation
    if site not in federation.holdings:
        raise InputError(
            f"partition.leave-out = '{site}' is not a site. {suggest(site, federation.holdings)}"
        )
    kept = {name: holding for name, holding in federation.holdings.items() if name != site}
    if not kept:
        raise InputError(f"partition.leave-out = '{site}' leaves no site to train on.")
    test = np.setdiff1d(federation.test, federation.holdings[site].test)
    without = replace(federation, holdings=kept, test=test)
    return without.noting(f"{site} is left out of the training and of the scores.")


def without_sealed(federation: Federation, experiment: Experiment) -> Federation:
    """Nothing can then score a test set that is always sealed. The other splits stay the same."""
    if experiment.evaluate.sealed != "always":
        return federation
    none = federation.test[:0]
    clients = {name: replace(rows, test=none) for name, rows in federation.holdings.items()}
    sealed = replace(federation, holdings=clients, test=none)
    return sealed.noting("The test set stays sealed, so this run has no test examples.")
