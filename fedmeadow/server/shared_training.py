"""Runs that differ only in their finish have the same rounds, so one can start from the other's."""

import shutil
from dataclasses import replace
from pathlib import Path

from fedmeadow.common.config import Experiment, flatten
from fedmeadow.common.config_file import read_tables
from fedmeadow.common.models.weights_file import PERSONAL_FILE
from fedmeadow.common.storage import PARTIAL
from fedmeadow.server.checkpoint import Checkpoint
from fedmeadow.server.run_folder import RunFolder
from fedmeadow.strategies.experiment import make_experiment
from fedmeadow.strategies.methods.fedavg import FedAvg
from fedmeadow.strategies.registry import make_parts

_AFTER_TRAINING = ("method", "personal.mask", "log.tensorboard")


def training_settings(experiment: Experiment) -> dict[str, object]:
    """All that decides the checkpoint after the last round."""
    parts = make_parts(experiment.method, experiment.options)
    training = [part for part in parts if not part.finish_only and not isinstance(part, FedAvg)]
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


def inherit_training(out: Path, experiment: Experiment, data_digest: str, donor: RunFolder) -> bool:
    """Fill the unused folder `out` from the donor's, if both train alike. Then it only resumes.

    `experiment` must be settled, as the donor's is.
    """
    trained = make_experiment(read_tables(donor.config, {}))
    # Without rounds there is nothing to save, and the start may depend on the finish.
    if not experiment.rounds or training_settings(experiment) != training_settings(trained):
        return False
    checkpoint = Checkpoint.load(donor.checkpoint)
    if checkpoint.data_digest != data_digest:
        return False
    staging = RunFolder(out.with_name(f".{out.name}{PARTIAL}"))
    shutil.rmtree(staging.path, ignore_errors=True)
    replace(checkpoint, settings=experiment.to_flat()).save(staging.checkpoint)
    shutil.copy(donor.metrics, staging.metrics)
    if donor.clients.exists():
        shutil.copytree(
            donor.clients, staging.clients, ignore=shutil.ignore_patterns(PERSONAL_FILE)
        )
    staging.write_config(experiment)
    staging.path.rename(out)
    return True
