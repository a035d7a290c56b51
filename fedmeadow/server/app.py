"""The ServerApp, as `flwr run` and a SuperLink start it. Our own launchers call `execute`."""

import json
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedmeadow.common.config.settings import Experiment
from fedmeadow.server.events import Event, describe, ending
from fedmeadow.server.job import Job, plan_description, plan_job
from fedmeadow.server.run.course import execute
from fedmeadow.server.run_config import settings_in
from fedmeadow.strategies.channel.clients import log_note

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the job that the run config describes."""
    mark = str(context.run_config.get("mark", ""))
    if mark:
        _run_for_a_follower(grid, context, mark)
    else:
        execute(grid, _job_from(context), lambda event: log_note(describe(event)))


def _run_for_a_follower(grid: Grid, context: Context, mark: str) -> None:
    """Run the job, and print its events after `mark` for `run --superlink` to read."""

    def report(event: Event) -> None:
        print(f"{mark}{json.dumps(event)}\n", end="", flush=True)

    try:
        job = _job_from(context)
        execute(grid, job, report)
    except Exception as error:
        report(ending(error))
        raise
    report({"event": "end", "summary": job.folder.summary_json()})


def _job_from(context: Context) -> Job:
    config = context.run_config
    file = Path(str(config["experiment"])) if config.get("experiment") else None
    out = Path(str(config["out"])) if config.get("out") else None
    settings = settings_in(config)
    if config.get("describes"):
        job = plan_description(file, settings, out)
    else:
        job = plan_job(file, settings, out, resume=config.get("resume") in (True, "true"))
    members = json.loads(str(config.get("members", "[]")))
    tries = Experiment.model_validate_json(str(config["tries"])) if config.get("tries") else None
    return job.model_copy(update={"members": members, "tries": tries})
