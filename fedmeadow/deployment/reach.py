"""How a command reaches real sites, if it does."""

from dataclasses import dataclass
from pathlib import Path

from fedmeadow.common.errors import InputError
from fedmeadow.server.events import Event, Report
from fedmeadow.server.job import Job

DEFAULT_ADDRESS = "0.0.0.0:9092"


@dataclass(frozen=True)
class Sites:
    """A command's options for real sites. With none of them set, it runs a simulation."""

    superlink: str | None = None  # a connection in the user's Flower config
    federation: Path | None = None
    address: str | None = None
    insecure: bool = False

    @property
    def served(self) -> bool:
        """Whether this process listens for the sites itself, as `serve` does."""
        return bool(self.federation or self.address is not None or self.insecure)

    @property
    def real(self) -> bool:
        """Whether the run is on real sites."""
        return self.served or bool(self.superlink)

    def check(self, simulated: bool) -> None:
        """Raise InputError for options that conflict, also with a `simulated` run's options."""
        if self.real and (simulated or (self.served and self.superlink)):
            raise InputError(
                "Choose one of a simulation's options, --superlink, and the options of `serve`."
            )
        if self.served and self.insecure == (self.federation is not None):
            raise InputError(
                "Give --federation, a folder from `fedmeadow federation create`. Or, without "
                "encryption or authentication, give --insecure."
            )

    def launch(self, job: Job, report: Report) -> None:
        """Run a job on the real sites, to its end."""
        if self.superlink:
            _on_superlink(self.superlink, job, report)
        else:
            from fedmeadow.deployment.serve import serve

            serve(job, self.address or DEFAULT_ADDRESS, self.federation, report)


def _on_superlink(connection: str, job: Job, report: Report) -> None:
    from fedmeadow.deployment.superlink.control import run_on_superlink

    def report_if_shared(event: Event) -> None:
        if event["event"] == "start" and not job.folder.config.exists():
            raise InputError(f"The SuperLink writes to {job.out}, which this machine cannot see.")
        report(event)

    settings = job.experiment.to_flat()
    wait = job.experiment.faults.wait
    out = str(job.out)
    run_on_superlink(connection, settings, out, job.resume, wait, report_if_shared, job.describes)
