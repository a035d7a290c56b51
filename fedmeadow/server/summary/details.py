"""details.json: the counts behind the summary, by class, client and stage."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedmeadow.common.arrays import Array
from fedmeadow.strategies.rounds.evaluation import Evaluation


def gather_details(
    stages: Mapping[str, Evaluation],
    classes: int,
    clients: Iterable[str],
    census: Mapping[str, Array],
) -> dict[str, Any]:
    *_, last = stages.values()
    recalls = {name: stage.test.sensitivities for name, stage in stages.items()}
    tested = last.test.by_class(last.test.confusion.true_counts())
    several = last.test.multi_label or any(len(own) > classes for own in census.values())
    if several:
        census = {client: own[1::2] for client, own in census.items()}
    return {
        "confusion": [] if several else last.test.confusion.cells(),
        "classes": [
            {
                "tested": tested.get(c, 0),
                "stages": {name: own.get(c) for name, own in recalls.items()},
            }
            for c in range(classes)
        ],
        "clients": [
            {
                "classes": [[c, round(n)] for c, n in enumerate(census.get(client, ())) if n],
                "tested": last.of_client(client)[0],
                "stages": {k: s.of_client(client)[1] for k, s in stages.items()},
            }
            for client in clients
        ],
    }
