"""`fedmeadow serve`: a run's server, as a process that sites connect to."""

from pathlib import Path

from fedmeadow.common.errors import InputError
from fedmeadow.deployment.credentials import ServerCredentials
from fedmeadow.deployment.direct.grid import listening
from fedmeadow.launch.environment import quiet_flower
from fedmeadow.server.events import Report
from fedmeadow.server.job import Job
from fedmeadow.server.run.course import execute


def serve(job: Job, address: str, federation: Path | None, report: Report) -> None:
    """Listen at `address`, and run the job on the sites that connect.

    Without a `federation` folder, there is no encryption or authentication. After a failure the
    sites are not dismissed, so they are there when the run resumes.
    """

    def note(text: str) -> None:
        report({"event": "note", "text": text})

    credentials = ServerCredentials(federation, note) if federation else None
    if credentials:
        credentials.check_certificate()
        members = sorted(credentials.members().sites)
        wanted = job.experiment.partition.clients
        if not job.resume and len(members) < wanted:
            raise InputError(
                f"partition.clients = {wanted} is the number of sites to wait for, but "
                f"{federation} has only {len(members)}."
            )
        job = job.model_copy(update={"members": members})

    with quiet_flower(), listening(address, credentials, note) as grid:
        execute(grid, job, report)
        grid.dismiss()
