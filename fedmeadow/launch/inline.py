"""Both apps in this process."""

from flwr.app import Context, RecordDict

from fedmeadow.client.app import app as client_app
from fedmeadow.client.worker import release_worker
from fedmeadow.launch.environment import quiet_flower
from fedmeadow.server.app import make_server_app
from fedmeadow.server.events import Report
from fedmeadow.server.grids.inline import InlineGrid
from fedmeadow.server.job import Job


def run_inline(job: Job, report: Report) -> None:
    grid = InlineGrid(client_app)
    try:
        with quiet_flower():
            make_server_app(job, report)(grid, Context(grid.run.run_id, 0, {}, RecordDict(), {}))
    finally:
        release_worker()
