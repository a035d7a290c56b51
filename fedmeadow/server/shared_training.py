"""Runs that differ only in their finish have the same rounds, so one can start from the other's."""

import shutil
from dataclasses import replace

from fedmeadow.common.config import Experiment, flatten
from fedmeadow.common.models.model_file import PERSONAL_FILE
from fedmeadow.common.storage import PARTIAL
from fedmeadow.server.checkpoint import Checkpoint
from fedmeadow.server.job import OPEN_CHOICES, Job
from fedmeadow.server.run_folder import RunFolder
from fedmeadow.strategies.registry import make_parts

_AFTER_TRAINING = ("method", "personal.mask")


def training_settings(experiment: Experiment) -> dict[str, object]:
    """All that decides the checkpoint after the last round."""
    parts = make_parts(experiment.method, experiment.options)
    training = [part for part in parts if not part.finish_only and part.name != "fedavg"]
    core = flatten(experiment.model_dump(exclude={"options"}))
    return {key: value for key, value in core.items() if key not in _AFTER_TRAINING} | {
        "parts": [
            (
                part.name,
                {
                    k: v
                    for k, v in part.options.model_dump().items()
                    if k not in part.finish_options
                },
            )
            for part in training
        ]
    }


def inherit_training(job: Job, donor: RunFolder, trained: Experiment) -> bool:
    """Fill the job's unused folder from the donor's, if they train alike. Then it only resumes."""
    asked, given = training_settings(job.experiment), training_settings(trained)
    if asked | {k: given[k] for k, value in OPEN_CHOICES.items() if asked[k] == value} != given:
        return False
    experiment = job.experiment.changed(data=trained.data, train=trained.train)
    staging = RunFolder(job.out.with_name(f".{job.out.name}{PARTIAL}"))
    shutil.rmtree(staging.path, ignore_errors=True)
    checkpoint = Checkpoint.load(donor.checkpoint)
    replace(checkpoint, settings=experiment.to_flat()).save(staging.checkpoint)
    shutil.copy(donor.metrics, staging.metrics)
    if donor.clients.exists():
        shutil.copytree(
            donor.clients, staging.clients, ignore=shutil.ignore_patterns(PERSONAL_FILE)
        )
    staging.write_config(experiment)
    staging.path.rename(job.out)
    return True
