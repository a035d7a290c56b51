"""Runs that differ only in their finish have the same rounds, so one can start from the other's."""

import shutil
from dataclasses import replace
from pathlib import Path

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.weights_file import PERSONAL_FILE
from fedmeadow.common.storage import PARTIAL
from fedmeadow.server.job import stored_experiment
from fedmeadow.server.store.checkpoint import Checkpoint
from fedmeadow.server.store.provenance import Provenance
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.strategies.experiment import training_settings


def stored_provenance(folder: RunFolder) -> Provenance | None:
    """What a run was made from, as far as its files say."""
    summary = folder.completed_summary()
    if summary and summary.inputs:
        return Provenance.model_validate(summary.inputs)
    return (
        _provenance_of(Checkpoint.load(folder.checkpoint)) if folder.checkpoint.exists() else None
    )


def _provenance_of(checkpoint: Checkpoint) -> Provenance:
    return Provenance(
        data=checkpoint.data_digest, arrangement=checkpoint.arrangement, code=checkpoint.code
    )


def inherit_training(
    out: Path, experiment: Experiment, inputs: Provenance, donor: RunFolder
) -> bool:
    """Fill the unused folder `out` from the donor's, if both train alike. Then it only resumes.

    `experiment` must be settled, as the donor's is.
    """
    if experiment.privacy.epsilon:  # the donor's clients have spent their budget
        return False
    try:
        trained = stored_experiment(donor)
        # Without rounds there is nothing to save, and the start may depend on the finish.
        if not experiment.rounds or training_settings(experiment) != training_settings(trained):
            return False
        checkpoint = Checkpoint.load(donor.checkpoint)
    except InputError:
        return False
    # Format 1 does not say all that it was trained on, and config.toml may have been edited.
    stored = _provenance_of(checkpoint)
    if checkpoint.ledger is None or checkpoint.ledger.missed or stored.changes(inputs):
        return False
    if checkpoint.settings != trained.to_flat():
        return False
    staging = RunFolder(out.with_name(f".{out.name}{PARTIAL}"))
    shutil.rmtree(staging.path, ignore_errors=True)
    replace(checkpoint, settings=experiment.to_flat()).save(staging.checkpoint)
    if donor.metrics.path.exists():
        shutil.copy(donor.metrics.path, staging.metrics.path)
    if donor.clients.exists():
        shutil.copytree(
            donor.clients, staging.clients, ignore=shutil.ignore_patterns(PERSONAL_FILE)
        )
    staging.write_config(experiment)
    staging.path.rename(out)
    return True
