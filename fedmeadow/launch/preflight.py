"""Finds bad input before an engine starts or a run folder exists."""

from dataclasses import dataclass

from fedmeadow.common.config import Experiment
from fedmeadow.common.data.federation import build_federation
from fedmeadow.common.data.proxy import proxy_digest
from fedmeadow.common.device import pick_device, pick_precision
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.pretrained import initial_model, with_preprocessing
from fedmeadow.server.job import Job, check_data, load_checkpoint


@dataclass(frozen=True)
class Checked:
    experiment: Experiment  # as config.toml will have it
    data_digest: str
    device: str


def preflight(job: Job) -> Checked:
    """This also fills the caches of data and weights, so workers never download or decode."""
    device = pick_device(job.experiment.train.device)
    if (checkpoint := load_checkpoint(job)) and checkpoint.sites:
        raise InputError(f"{job.out} ran on real sites. Resume it with `serve` or --superlink.")
    experiment = job.experiment if checkpoint else with_preprocessing(job.experiment)
    pool = build_federation(experiment).pool
    for name in experiment.model.names:
        build_model(pool.spec.variant(name))
    if experiment.model.pretrained and not checkpoint:
        initial_model(experiment, pool.spec)
    digest = pool.digest + proxy_digest(experiment.distill.proxy, pool.spec)
    check_data(job, checkpoint, digest)
    precision = pick_precision(experiment.train.precision, device)
    return Checked(experiment.settled(pool.spec.image_size, precision), digest, device.type)
