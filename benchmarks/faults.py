"""Kills a site, cuts a link, stalls an upload and kills the server, in each kind of deployment.

Each site is in its own network namespace, so this needs Linux, root, iproute2 and nginx. The run is
FedFD with mixed widths. It must finish, keep every completed round, and end with all its sites.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from deployments import MODES, Deployment
from machines import SERVER, Namespaces, wait_until
from relay import Relay

from fedmeadow.common.config.file import read_tables
from fedmeadow.deployment.rehearsal import write_sites
from fedmeadow.server.store.checkpoint import Checkpoint
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.strategies.experiment import make_experiment

DEADLINE = 90
SETTINGS = {
    "method": "heterofl+fedfd",
    "rounds": 8,
    "model.name": "cnn",
    "model.widths": [1.0, 0.5],
    "partition.clients": 3,
    "partition.scheme": "iid",
    "train.epochs": 6,  # a round must last long enough to be interrupted
    "train.lr": 0.005,
    "evaluate.every": 0,
    "distill.proxy": "generator",
    "distill.generator-steps": 1,
    "distill.samples": 32,
    "faults.grace": 120,
    "faults.deadline": DEADLINE,
}


def drill(deployment: Deployment, network: Namespaces, relay: Relay) -> list[str]:
    """Cause each fault in one deployment, and return what went wrong."""
    folder = RunFolder(deployment.out)
    run = deployment.submit()

    def saved() -> int:
        return Checkpoint.load(folder.checkpoint).round if folder.checkpoint.exists() else 0

    def wait_for(condition: Callable[[], bool], what: str) -> None:
        wait_until(lambda: condition() or (run.status or 0) > 0, what, 900)
        if not condition():
            raise RuntimeError(f"The run failed before {what}.{deployment.logs()}")

    def in_next_round(fault: str) -> int:
        done = saved()
        wait_for(lambda: saved() > done, f"round {done + 1}")
        time.sleep(deployment.rounds()[0]["seconds"] / 3)
        print(f"  round {saved() + 1}: {fault}", flush=True)
        return saved()

    in_next_round("client-1 is killed, and restarts")
    deployment.services["client-1"].kill()

    done = in_next_round("the link of client-2 is cut, until a round has done without it")
    network.set_link("client-2", up=False)
    wait_for(lambda: any(line["failed"] for line in deployment.rounds()[done:]), "that round")
    network.set_link("client-2", up=True)

    stalled = in_next_round("the uploads of client-0 stall, until a round has done without it")
    relay.stalls_uploads = True

    def without_it() -> list[dict[str, Any]]:
        return [line for line in deployment.rounds()[stalled:] if "client-0" in line["failures"]]

    wait_for(lambda: bool(without_it()), "that round")
    relay.stalls_uploads = False

    done = in_next_round("the server is killed, and restarts")
    deployment.services[SERVER].kill()
    before = deployment.rounds()[:done]

    wait_for(lambda: run.status == 0, "its end")
    rounds = deployment.rounds()
    summary = folder.summary_json()
    for line in rounds:
        print(f"  {line['round']}: {line['seconds']:.0f} s, left out {line['failures'] or 'none'}")
    print(f"  accuracy by width: {[(m['width'], m['accuracy']) for m in summary['models']]}")
    numbers = [line["round"] for line in rounds]
    checks = {
        "a completed round was lost or run again": rounds[:done] == before,
        "a round is missing or doubled": numbers == list(range(1, summary["rounds"] + 1)),
        "the stalled upload cost another's update": without_it()[0]["clients"] == 2,
        "a round overran its deadline": all(
            line["seconds"] < DEADLINE + 20 for line in rounds[:-1]
        ),
        "a site was not back for the last round": not rounds[-1]["failed"],
        "a site has no released model": all(
            any(deployment.home(site).glob("*/run-*/model.safetensors"))
            for site in deployment.sites
        ),
    }
    return [problem for problem, passed in checks.items() if not passed]


def main() -> None:
    """Drill each kind of deployment, and exit with 1 if anything went wrong."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and the logs")
    args = parser.parse_args()
    problems = []
    with tempfile.TemporaryDirectory() as scratch:
        for mode in args.modes:
            print(mode, flush=True)
            root = Path(args.keep or scratch).resolve() / mode
            network = Namespaces()
            sites = write_sites(make_experiment(read_tables(None, SETTINGS)), root)
            deployment = MODES[mode](root, network, restart=True)
            relay = Relay(deployment.address, partial(network.enter, "client-0"))
            with network.built(list(sites)), relay:
                deployment.routes["client-0"] = relay.address
                with deployment:
                    problems += [
                        f"{mode}: {problem}" for problem in drill(deployment, network, relay)
                    ]
    print("\n".join(problems) or "Every run finished, and no completed round was lost.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
