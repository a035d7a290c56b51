"""Using the runs that a folder already holds: whole, or for the rounds that a new run shares."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.weights_file import PERSONAL_FILE
from fedmeadow.common.storage import PARTIAL
from fedmeadow.server.job import Job, plan_job, stored_experiment
from fedmeadow.server.store.checkpoint import Checkpoint
from fedmeadow.server.store.provenance import Provenance, code_digests, weights_digest
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.strategies.experiment import training_settings

if TYPE_CHECKING:
    from fedmeadow.launch.preflight import Checked


def check_current(job: Job) -> "Checked":
    """Check a job's input, and refuse a stored run that today's data and code would not give."""
    from fedmeadow.launch.preflight import preflight  # loads PyTorch

    checked = preflight(job)
    refuse_changes(job, checked.inputs)
    return checked


def check_on_sites(job: Job) -> None:
    """Refuse a stored run that was simulated, or made by other code. The data is at the sites."""
    stored = _stored_provenance(job.folder)
    if stored:
        if job.folder.checkpoint.exists() and not Checkpoint.load(job.folder.checkpoint).sites:
            raise InputError(f"{job.out} was simulated, and cannot be compared with real sites.")
        code = code_digests(job.experiment) | weights_digest(job.experiment)
        refuse_changes(job, stored.model_copy(update={"code": code}))


def refuse_changes(job: Job, now: Provenance) -> None:
    """Raise InputError if the job's folder holds a run that was made from other inputs."""
    stored = _stored_provenance(job.folder)
    changes = stored.changes(now) if stored else ()
    if changes:
        raise InputError(
            f"{job.out} cannot be compared with new runs, since {' and '.join(changes)} has "
            "changed. Choose another --out, or delete that run to train it again."
        )


def with_shared_training(job: Job, checked: "Checked", out: Path) -> Job:
    """Return the job, or one that only finishes, if a run in `out` has trained the same rounds."""
    if job.out.exists():
        return job
    for donor in map(RunFolder, sorted(out.glob(f"*/{job.out.name}"))):
        is_whole = donor.checkpoint.exists() and donor.completed_summary()
        if is_whole and _inherit_training(job.out, checked.experiment, checked.inputs, donor):
            return plan_job(None, {}, job.out, resume=True)
    return job


def _stored_provenance(folder: RunFolder) -> Provenance | None:
    """Return what a run was made from, as far as its files say."""
    summary = folder.completed_summary()
    if summary and summary.inputs:
        return Provenance.model_validate(summary.inputs)
    if folder.checkpoint.exists():
        return _provenance_of(Checkpoint.load(folder.checkpoint))
    return None


def _provenance_of(checkpoint: Checkpoint) -> Provenance:
    return Provenance(
        data=checkpoint.data_digest, arrangement=checkpoint.arrangement, code=checkpoint.code
    )


def _inherit_training(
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
    checkpoint.model_copy(update={"settings": experiment.to_flat()}).save(staging.checkpoint)
    if donor.metrics.path.exists():
        shutil.copy(donor.metrics.path, staging.metrics.path)
    if donor.clients.exists():
        shutil.copytree(
            donor.clients, staging.clients, ignore=shutil.ignore_patterns(PERSONAL_FILE)
        )
    staging.write_config(experiment)
    staging.path.rename(out)
    return True
