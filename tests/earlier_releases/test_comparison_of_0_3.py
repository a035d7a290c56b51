"""A comparison that 0.3 stored goes on. Its second seed was interrupted in its first run."""

import csv
import shutil
from pathlib import Path

from fedmeadow import api

STORED = Path(__file__).parents[1] / "released" / "0.3" / "comparison"
SETTINGS = {
    "data.source": "breast-cancer",
    "model.name": "linear",
    "rounds": 2,
    "partition.clients": 2,
    "train.precision": "fp32",
    "train.device": "cpu",
}


def test_it_keeps_its_scores_goes_on_and_takes_a_tuned_row(tmp_path):
    out = shutil.copytree(STORED, tmp_path / "comparison")
    events = []
    keywords = {"out": out, "engine": "inline", "report": events.append, "target": 0.9}
    fedavg, fedprox = api.compare(None, SETTINGS, methods=["fedavg"], seeds=2, **keywords)
    assert [event["round"] for event in events if event["event"] == "round"] == [2]
    assert (fedavg["seeds"], fedavg["bytes_up_mean"]) == (2, None)  # 0.3 did not count them
    assert fedavg["rounds_to_target_mean"] == 1
    _, before = csv.DictReader((STORED / "comparison.csv").read_text().splitlines())
    assert (fedprox["fedprox.mu"], fedprox["accuracy_mean"]) == (
        0.1,
        float(before["accuracy_mean"]),
    )

    tune = {"fedavgm.momentum": [0.5]}
    table = api.compare(None, SETTINGS, methods=["fedavgm"], tune=tune, **keywords)
    assert [(row["method"], row["seeds"]) for row in table] == [
        ("fedavgm", 1),
        ("fedavg", 2),
        ("fedprox", 1),
    ]
