"""Checks a job's input, then hands it to an engine."""

import torch

from fedmeadow.launch.inline import run_inline
from fedmeadow.launch.preflight import preflight
from fedmeadow.launch.ray_engine import run_on_ray
from fedmeadow.launch.resources import size_workers, usable_cores
from fedmeadow.server.events import Report
from fedmeadow.server.job import Job


def launch(job: Job, engine: str, workers: int | None, report: Report) -> None:
    device = preflight(job).device
    if engine == "inline":
        run_inline(job, report)
    else:
        gpus = torch.cuda.device_count() if device == "cuda" else 0
        run_on_ray(job, size_workers(job.experiment, usable_cores(), gpus, workers), report)
