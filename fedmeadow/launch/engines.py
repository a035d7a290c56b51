"""Checks a job's input, then hands it to an engine."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from fedmeadow.common.errors import InputError, suggest
from fedmeadow.launch.ray_engine import RayEngine
from fedmeadow.launch.resources import size_workers, usable_cores
from fedmeadow.server.events import Report
from fedmeadow.server.job import Job

Launch = Callable[[Job], None]


@contextmanager
def launcher(
    engine: str, workers: int | None, cluster: str | None, report: Report, warm: bool = False
) -> Iterator[Launch]:
    """Ray starts with the first job. With `warm`, the process that will host it starts now."""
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
            import torch

            from fedmeadow.common.device import pick_device
            from fedmeadow.launch.preflight import preflight

            if engine == "inline":
                from fedmeadow.launch.inline import run_inline

                preflight(job, trains_here=True)
                return run_inline(job, report)
            device = pick_device(job.experiment.train.device, in_child=True)
            gpus = torch.cuda.device_count() if device.type == "cuda" else 0
            resources = size_workers(job.experiment, usable_cores(), gpus, workers, cluster or "")
            if not cluster:  # others may share one, so only good input gets that far
                ray.start(resources)
            preflight(job)
            ray.run(job, resources, report)

        yield launch
