"""The ServerApp. `flwr run` gives it its job in the run config; our launcher gives it directly."""

import json
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedmeadow.server.events import Event, Report, describe, ending
from fedmeadow.server.job import Job, plan_job
from fedmeadow.server.run import execute
from fedmeadow.strategies.channel.clients import log_note


def make_server_app(job: Job | None = None, report: Report | None = None) -> ServerApp:
    """Return a ServerApp that runs `job`, or without one the job in Flower's run config."""
    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        mark = str(context.run_config.get("mark", ""))
        if job is not None and report is not None:
            execute(grid, job, report)
        elif mark:
            _run_for_a_follower(grid, context, mark)
        else:
            execute(grid, _job_from(context), lambda event: log_note(describe(event)))

    return server_app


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
    settings = json.loads(str(config.get("settings", "{}")))
    job = plan_job(file, settings, out, resume=config.get("resume") in (True, "true"))
    return job.model_copy(update={"members": json.loads(str(config.get("members", "[]")))})


app = make_server_app()
