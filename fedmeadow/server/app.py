"""The ServerApp. `flwr run` gives it its job in the run config; our launcher gives it directly."""

from logging import INFO
from pathlib import Path

from flwr.app import Context
from flwr.common.logger import log
from flwr.serverapp import Grid, ServerApp

from fedmeadow.server.events import Report, describe
from fedmeadow.server.job import Job, plan_job
from fedmeadow.server.run import execute


def make_server_app(job: Job | None = None, report: Report | None = None) -> ServerApp:
    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        execute(
            grid,
            job or _job_from_run_config(context),
            report or (lambda event: log(INFO, "%s", describe(event))),
        )

    return server_app


def _job_from_run_config(context: Context) -> Job:
    config = context.run_config
    file, out = (Path(str(config[k])) if config.get(k) else None for k in ("experiment", "out"))
    return plan_job(file, {}, out, resume=config.get("resume") in (True, "true"))


app = make_server_app()
