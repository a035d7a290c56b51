"""Flower's simulation on a private Ray or on a cluster, woken by messages instead of a timer."""

import os
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from typing import Any, cast

from flwr.app import Context, Message
from flwr.server.superlink.fleet.vce import vce_api
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from fedmeadow.common.errors import InputError
from fedmeadow.common.storage import PARTIAL, check_writable
from fedmeadow.launch.environment import CARDS_VARIABLE, visible_cards, worker_variables
from fedmeadow.launch.ray_worker import WorkerApp, share_arrays
from fedmeadow.launch.resources import WORKERS_PER_GPU, Resources

_PATIENCE = 0.05  # seconds that a pull waits for a reply


def simulate(server_app: ServerApp, resources: Resources, scratch: Path) -> None:
    """Run the ServerApp in Flower's simulation, with one node a worker."""
    # On a private Ray, its CPUs are only tokens, one a worker; `train.threads` sets the threads.
    workers = resources.workers
    per_worker = {"num_cpus": 1, "num_gpus": resources.gpu_share}
    if resources.cluster:
        workers, per_worker = _join_cluster(resources)
    elif resources.card is not None:
        os.environ[CARDS_VARIABLE] = visible_cards(resources.card + 1)[-1]
    private: dict[str, Any] = {
        "num_cpus": workers,
        "num_gpus": resources.gpus,
        "_temp_dir": str(scratch),
    }
    run_simulation(
        _without_polling(server_app),
        WorkerApp(),
        num_supernodes=workers,
        backend_config={
            "client_resources": {**per_worker},
            "init_args": {"address": "local", **private},
        },
    )


def check_nodes_see(folder: Path) -> None:
    """Raise InputError unless each node of the cluster would write to this very folder.

    Clients store their state and their models there. On a node's own disk these would be lost.
    """
    existing = next(path for path in (folder, *folder.parents) if path.is_dir())
    check_writable(existing)
    with NamedTemporaryFile(dir=existing, prefix=".", suffix=PARTIAL) as mark:
        path = Path(mark.name)
        answers = _ask_nodes(lambda: path.exists())
    for address, sees in answers:
        if not sees:
            raise InputError(
                f"The Ray node {address} does not see {existing}. Choose an --out that all nodes "
                "share, at the same path."
            )


def _ask_nodes(question: Callable[[], bool]) -> list[tuple[str, bool]]:
    """Return the address and the answer of each node that can have workers.

    A node that has just died is waited for until Ray knows that, and is then left out.
    """
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task: Any = ray.remote(num_cpus=0)(question)
    asked = []
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("CPU"):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            answer = task.options(scheduling_strategy=there).remote()
            asked.append((node["NodeManagerAddress"], answer))
    answers = []
    for address, answer in asked:
        with suppress(RayError):
            answers.append((address, ray.get(answer)))
    return answers


def _join_cluster(resources: Resources) -> tuple[int, dict[str, float]]:
    """Connect to the cluster, and return how many workers to start and what each needs.

    Flower then finds Ray running, and fills the cluster with workers.
    """
    import ray
    from flwr.simulation.ray_transport.ray_actor import pool_size_from_resources

    host, _, port = resources.cluster.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(resources.cluster, runtime_env={"env_vars": worker_variables(os.environ)})
        _ask_nodes(lambda: True)  # or a worker would be planned on a dead node, and never start
        on_gpus = resources.may_use_gpus and ray.cluster_resources().get("GPU")
        per_worker = {
            "num_cpus": resources.threads,
            "num_gpus": 1 / WORKERS_PER_GPU if on_gpus else 0.0,
        }
        room = pool_size_from_resources(per_worker)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot use the Ray cluster at {resources.cluster}: {error}") from None
    return min(room, resources.workers), per_worker


def _without_polling(server_app: ServerApp) -> ServerApp:
    """Return the app with Flower woken by each message. Its own timer takes up to 0.1 s."""
    sent = threading.Event()
    replied = threading.Event()
    forward = vce_api.add_messages_to_queue

    def until_sent(seconds: float) -> None:
        sent.wait(seconds)
        sent.clear()

    def forward_at_once(state: Any, queue: Any, nodes: Any, stop: threading.Event) -> None:
        state.store_message_ins = _then(state.store_message_ins, sent)
        state.store_message_res = _then(state.store_message_res, replied)
        woken_stop: Any = SimpleNamespace(is_set=stop.is_set, wait=until_sent)
        forward(state, queue, nodes, woken_stop)

    cast(Any, vce_api).add_messages_to_queue = forward_at_once
    woken = ServerApp()

    @woken.main()
    def run(grid: Grid, context: Context) -> None:
        push = grid.push_messages
        pull = grid.pull_messages

        def pull_patiently(message_ids: Iterable[str]) -> Iterable[Message]:
            ids = list(message_ids)
            replied.clear()
            replies = list(pull(ids))
            if not replies and replied.wait(_PATIENCE):
                return pull(ids)
            return replies

        cast(Any, grid).push_messages = lambda messages: push(map(share_arrays, messages))
        cast(Any, grid).pull_messages = pull_patiently
        server_app(grid, context)

    return woken


def _then(store: Callable[..., Any], event: threading.Event) -> Callable[..., Any]:
    """Return a function that calls `store` and then sets the event."""

    def store_and_tell(*arguments: Any, **keywords: Any) -> Any:
        try:
            return store(*arguments, **keywords)
        finally:
            event.set()

    return store_and_tell
