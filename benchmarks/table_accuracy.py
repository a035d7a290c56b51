"""The default for tables against scikit-learn on the pooled rows, on a run's own split.

    python benchmarks/table_accuracy.py TABLE.csv... [--seeds 0,1,2] [--set KEY=VALUE]...

A table has the column `label`. Its sites are the clients if it names any, and otherwise ten skewed
ones are dealt. It prints the mean AUROC over the seeds, or R² for a regression. The baselines have
scikit-learn's defaults, and get the model's standardised and one-hot inputs.
"""

import argparse
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, roc_auc_score

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.strategies.experiment import make_experiment


def auroc(labels: np.ndarray, chances: np.ndarray) -> float:
    """Return the mean over the tested classes, each against the rest."""
    tested = np.unique(labels)
    return float(np.mean([roc_auc_score(labels == k, chances[:, k]) for k in tested]))


def measure(settings: dict[str, Any]) -> list[float]:
    """Return the scores of FedMeadow, the linear fit and the trees, and FedMeadow's CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        summary = api.run(None, settings, out=Path(folder, "run"), engine="inline")
        seconds = time.process_time() - start
        model = api.load_model(Path(folder, "run"))
    federation = build_federation(make_experiment(read_tables(None, settings)))
    pool = federation.pool
    train = np.concatenate([rows.train for rows in federation.clients.values()])
    stored = [torch.from_numpy(pool.inputs(rows)) for rows in (train, federation.test)]
    with torch.no_grad():
        seen, unseen = (model.preprocessing(rows).numpy() for rows in stored)
        outputs = model(stored[1])
    known, truth = pool.labels[train], pool.labels[federation.test]
    if summary["task"] == "regression":
        baselines = (Ridge(), HistGradientBoostingRegressor(random_state=settings["seed"]))
        answers = [outputs[:, 0], *(each.fit(seen, known).predict(unseen) for each in baselines)]
        return [*(r2_score(truth, answer) for answer in answers), seconds]
    trees = HistGradientBoostingClassifier(random_state=settings["seed"])
    chances = [model.probabilities(outputs.double()).numpy()]
    for baseline in (LogisticRegression(max_iter=1000), trees):
        chances.append(baseline.fit(seen, known).predict_proba(unseen))
    return [*(auroc(truth, each) for each in chances), seconds]


def main() -> None:
    """Print a row for each table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--set", action="append", default=[], help="the value is written in TOML")
    arguments = parser.parse_args()
    pairs = (pair.split("=", 1) for pair in arguments.set)
    changes = {key: tomllib.loads(f"value = {value}")["value"] for key, value in pairs}
    print("| Table | FedMeadow | Linear | Trees | Least lead over linear | CPU seconds |")
    for table in arguments.tables:
        settings = {"data.source": table, **changes}
        seeds = map(int, arguments.seeds.split(","))
        scores = np.array([measure(settings | {"seed": seed}) for seed in seeds])
        ours, linear, trees, seconds = scores.mean(0)
        lead = (scores[:, 0] - scores[:, 1]).min()
        cells = f"{ours:.3f} | {linear:.3f} | {trees:.3f} | {lead:+.3f} | {seconds:.0f}"
        print(f"| {Path(table).stem} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
