"""Checks a job's input, then hands it to an engine."""

import torch

from fedmeadow.common.data.federation import build_federation
from fedmeadow.common.device import pick_device
from fedmeadow.common.models.build import build_model
from fedmeadow.launch.inline import run_inline
from fedmeadow.launch.ray_engine import run_on_ray
from fedmeadow.launch.resources import size_workers, usable_cores
from fedmeadow.server.events import Report
from fedmeadow.server.job import Job, load_checkpoint


def launch(job: Job, engine: str, workers: int | None, report: Report) -> None:
    # Bad input is found here, before a run folder exists. This also fills the data cache, so
    # workers never download or decode.
    device = pick_device(job.experiment.train.device)
    pool = build_federation(job.experiment).pool
    build_model(pool.spec)
    load_checkpoint(job, pool.digest)
    if engine == "inline":
        run_inline(job, report)
    else:
        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        run_on_ray(job, size_workers(job.experiment, usable_cores(), gpus, workers), report)
