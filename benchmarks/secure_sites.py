"""`fedavg+ccvr` with and without `privacy.secure`, on real processes, one of which is killed.

The site dies while it trains, so under `privacy.secure` its peers have masks that only its key can
remove. It does not come back.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from deployments import MODES
from machines import Network, wait_until

from fedmeadow.common.config.file import parse_overrides, read_tables
from fedmeadow.deployment.rehearsal import write_sites
from fedmeadow.strategies.experiment import make_experiment

VICTIM = "client-1"
FATAL_ROUND = 3
SETTINGS = {
    "method": "fedavg+ccvr",
    "rounds": 4,
    "data.source": "digits",
    "model.name": "convnet",
    "partition.clients": 4,  # the fewest of which a secure sum can lose one
    "partition.alpha": 0.5,
    "train.epochs": 5,  # a round must last long enough to be interrupted
    "train.device": "cpu",
    "faults.grace": 3,
}


def run_with_a_death(
    root: Path, mode: str, changes: dict[str, Any]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Kill a site in mid-round, and return the run's summary and its lines of metrics."""
    experiment = make_experiment(read_tables(None, SETTINGS | changes))
    write_sites(experiment, root)
    deployment = MODES[mode](root, Network())

    def has_shared_its_keys() -> bool:
        [journal] = deployment.home(VICTIM).glob("*/*/sent.jsonl")
        lines = journal.read_text().splitlines()
        trained = max(number for number, line in enumerate(lines) if '"training"' in line)
        return len(lines) - trained > 4  # two steps end a sum, and two begin the next

    with deployment:
        run = deployment.submit()
        wait_until(lambda: run.status or len(deployment.rounds()) >= FATAL_ROUND - 1, "round 2")
        if experiment.privacy.secure:
            wait_until(has_shared_its_keys, "its keys")
        time.sleep(deployment.rounds()[-1]["seconds"] / 10)
        deployment.services[VICTIM].kill()
        wait_until(lambda: run.status is not None, "the run", 1800)
        if run.status:
            raise RuntimeError(f"The run failed.{deployment.logs()}")
    return json.loads((deployment.out / "summary.json").read_text()), deployment.rounds()


def main() -> None:
    """Print a line for the plain run, and one for the secure run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=["direct", "superlink"], default="direct")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and the logs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("plain", "secure"):
            root = Path(args.keep or scratch).resolve() / name
            changes = parse_overrides(args.set) | {"privacy.secure": name == "secure"}
            summary, rounds = run_with_a_death(root, args.mode, changes)
            print(
                f"{name}: accuracy {summary['accuracy']:.2%} on {summary['tested']} examples, "
                f"sites by round {[line['clients'] for line in rounds]}, "
                f"round 2 took {rounds[1]['seconds']:.1f} s and {rounds[1]['bytes_up']:,} bytes up",
                flush=True,
            )


if __name__ == "__main__":
    main()
