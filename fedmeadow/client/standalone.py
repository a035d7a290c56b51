"""One client of an experiment by itself, for a user's own `client_fn`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
from flwr.app import Context, MetricRecord

from fedmeadow.client.worker import ClientData, worker_for
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.pretrained import with_preprocessing
from fedmeadow.common.models.spec import task_of
from fedmeadow.common.protocol.handshake import RunSetup
from fedmeadow.strategies.experiment import make_settings

_FITS = "fedmeadow.fits"  # in the Context's state


def client_of_node(context: Context, file: Path | None, overrides: Mapping[str, Any]) -> ClientData:
    """Return the experiment's client whose number is the node's `partition-id`."""
    experiment = with_preprocessing(make_settings(read_tables(file, overrides)))
    if experiment.privacy.hides_clients:
        raise InputError(
            "A NumPyClient's `fit` returns its weights as they are, so [privacy] would not hold. "
            "Use `fedmeadow run`, or leave that table out."
        )
    start = json.dumps([context.run_id, experiment.model_dump_json()])
    worker = worker_for(RunSetup(start=start, experiment=experiment), None)
    names = list(worker.federation.clients)
    number = context.node_config.get("partition-id")
    if not isinstance(number, int) or not 0 <= number < len(names):
        raise InputError(
            f"The experiment has {len(names)} clients, so a node's partition-id must be from 0 to "
            f"{len(names) - 1}. This one has {number!r}."
        )
    task = task_of(worker.spec)
    clients = worker.federation.clients.values()
    pool = worker.pool
    sums = sum(task.unit_sums(pool.labels[c.train], pool.groups[c.train]) for c in clients)
    if np.size(sums):
        worker.set_units(task.units_from(np.asarray(sums)))
    return ClientData(names[number], worker, Path())  # plain training keeps no files


def count_fit(context: Context) -> int:
    """Return how often the node has been asked to train, with this time."""
    record = context.state.metric_records.setdefault(_FITS, MetricRecord({"count": 0}))
    count = cast(int, record["count"]) + 1
    record["count"] = count
    return count
