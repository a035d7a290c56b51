"""The process that hosts Flower's simulation. `ray_engine` starts it."""

import json
import os
import shutil
import sys
import threading

from fedmeadow.launch.processes import kill_session
from fedmeadow.launch.ray_engine import Order
from fedmeadow.server.events import Event, ending


def main() -> None:
    order = Order.model_validate_json(sys.stdin.readline())
    os.set_inheritable(order.events_fd, False)  # or Ray would hold the pipe open after a crash
    threading.Thread(target=_die_with_parent, args=(order,), daemon=True).start()
    events = os.fdopen(order.events_fd, "w", buffering=1)

    def report(event: Event) -> None:
        try:
            events.write(json.dumps(event) + "\n")
        except BrokenPipeError:
            _die_with_parent(order)

    from flwr.app import Context
    from flwr.serverapp import Grid, ServerApp
    from flwr.simulation import run_simulation

    from fedmeadow.client.app import app as client_app
    from fedmeadow.server.app import make_server_app

    supervised = ServerApp()

    @supervised.main()
    def run(grid: Grid, context: Context) -> None:
        # Reported from here, so that nobody waits for Ray's slow, orderly shutdown.
        try:
            make_server_app(order.job, report)(grid, context)
        except Exception as error:
            report(ending(error))
        else:
            report({"event": "end"})

    resources = order.resources
    try:
        run_simulation(
            supervised,
            client_app,
            num_supernodes=resources.workers,
            backend_config={
                # Ray's CPUs are only tokens here, one a worker; `train.threads` sets the threads.
                "client_resources": {"num_cpus": 1, "num_gpus": resources.gpu_share},
                "init_args": {
                    "address": "local",
                    "num_cpus": resources.workers,
                    "num_gpus": resources.gpus,
                    "_temp_dir": str(order.scratch),
                },
            },
        )
    except Exception as error:
        report(ending(error.__cause__ if isinstance(error.__cause__, Exception) else error))


def _die_with_parent(order: Order) -> None:
    """Standard input closes when the parent goes, even by SIGKILL."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    kill_session(os.getpid())
    shutil.rmtree(order.scratch, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
