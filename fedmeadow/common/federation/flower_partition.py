"""Dealing by one of Flower Datasets' partitioners."""

import ast
import inspect
from typing import Any

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.errors import InputError, explain, import_extra, suggest


def flower_hands(call: str, labels: Array, clients: int, seed: int) -> list[Array]:
    """`call` is like "PathologicalPartitioner(num_classes_per_partition=2)". It is never run."""
    name, arguments = _parse(call)
    module = import_extra("flwr_datasets.partitioner", "flwr-datasets", "partition.partitioner")
    if name not in module.__all__:
        raise InputError(f"partition.partitioner: no '{name}'. {suggest(name, module.__all__)}")
    kind = getattr(module, name)
    ours = {"num_partitions": clients, "partition_by": "label", "seed": seed}
    accepted = {key: ours[key] for key in inspect.signature(kind).parameters if key in ours}
    # Shuffled, since some partitioners cut the rows as they come.
    order = np.random.default_rng(seed).permutation(len(labels))
    datasets = import_extra("datasets", "flwr-datasets", "partition.partitioner")
    try:
        partitioner = kind(**accepted | arguments)
        partitioner.dataset = datasets.Dataset.from_dict({"row": order, "label": labels[order]})
        numbers = range(partitioner.num_partitions)
        hands = [np.array(list(partitioner.load_partition(n)["row"]), int) for n in numbers]
    except Exception as error:
        raise InputError(f"partition.partitioner = '{call}' failed: {explain(error)}") from None
    if len(hands) != clients:
        raise InputError(
            f"'{call}' makes {len(hands)} clients, and partition.clients is {clients}."
        )
    return hands


def _parse(call: str) -> tuple[str, dict[str, Any]]:
    try:
        match ast.parse(call.strip(), mode="eval").body:
            case ast.Name(name):
                return name, {}
            case ast.Call(ast.Name(name), [], keywords):
                return name, {str(word.arg): ast.literal_eval(word.value) for word in keywords}
    except (SyntaxError, ValueError):
        pass
    raise InputError(f"partition.partitioner = '{call}': write it as Name(keyword=value, ...).")
