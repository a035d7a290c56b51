"""The launcher, which checks a job's input and then hands the job to an engine."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from fedmeadow.common.errors import InputError, suggest
from fedmeadow.launch.environment import keep_memory, quiet_flower
from fedmeadow.launch.ray_engine import RayEngine
from fedmeadow.launch.resources import size_workers
from fedmeadow.server.events import Report
from fedmeadow.server.job import Job

Launch = Callable[[Job], None]


@contextmanager
def launcher(
    engine: str, workers: int | None, cluster: str | None, report: Report, warm: bool = False
) -> Iterator[Launch]:
    """Yield a function that runs a job to its end.

    Args:
        engine: "ray", or "inline" for both apps in this process.
        workers: The number of Ray's workers, or None for as many as fit.
        cluster: The HOST:PORT of a Ray that is running already, or None for a private one.
        report: The function that is called with each event of a run.
        warm: Whether the process that hosts Ray starts at once, and not with the first job.

    Raises:
        InputError: The engine, the workers or the cluster's address is not valid.
    """
    if engine not in ("ray", "inline"):
        raise InputError(f"Unknown engine '{engine}'. {suggest(engine, ['ray', 'inline'])}")
    if workers is not None and workers < 1:
        raise InputError(f"workers = {workers}: it must be at least 1.")
    if cluster is not None and not (engine == "ray" and re.fullmatch(r"[^/\s]+:\d{1,5}", cluster)):
        raise InputError("--ray-address takes the HOST:PORT of a Ray head, with the Ray engine.")

    with closing(RayEngine()) as ray:
        if warm and engine == "ray" and not cluster:
            ray.warm_up()

        def launch(job: Job) -> None:
            if engine == "inline":
                _run_inline(job, report)
            else:
                _run_on_ray(job, report, ray, workers, cluster or "")

        yield launch


# These two import late, so that a mistake in the arguments is reported before PyTorch loads.
def _run_inline(job: Job, report: Report) -> None:
    from fedmeadow.client.app import app as client_app
    from fedmeadow.client.cohort import introduction
    from fedmeadow.client.worker import release_worker
    from fedmeadow.common.protocol.handshake import RunSetup
    from fedmeadow.launch.preflight import preflight
    from fedmeadow.server.grids.inline import InlineGrid
    from fedmeadow.server.run.course import execute

    keep_memory()
    try:
        if job.describes:  # bad input must show here, since a node's error is no InputError
            introduction(RunSetup(start="", experiment=job.experiment), None)
        else:
            preflight(job, trains_here=True)
        with quiet_flower():
            execute(InlineGrid(client_app), job, report)
    finally:
        release_worker()


def _run_on_ray(
    job: Job, report: Report, ray: RayEngine, workers: int | None, cluster: str
) -> None:
    import joblib
    import torch

    from fedmeadow.common.device import pick_device
    from fedmeadow.launch.preflight import preflight

    if cluster and ":" in job.experiment.train.device:
        raise InputError(
            f"train.device = '{job.experiment.train.device}' names a card, but a Ray cluster deals "
            'out its own. Set it to "cuda", and start Ray with CUDA_VISIBLE_DEVICES.'
        )
    device = pick_device(job.experiment.train.device, in_child=True)
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    cores = joblib.cpu_count()  # it heeds the affinity mask and a container's quota
    resources = size_workers(job.experiment, cores, gpus, workers, cluster)
    if not cluster:  # others may share one, so only good input gets that far
        ray.start(resources)
    preflight(job)
    ray.run(job, resources, report)
