"""A run's rounds and finishes as TensorBoard scalars."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from fedmeadow.common.errors import import_extra
from fedmeadow.server.events import Event, Report
from fedmeadow.server.job import Job
from fedmeadow.server.store.metrics_log import scalars


@contextmanager
def also_to_tensorboard(job: Job, report: Report) -> Iterator[Report]:
    """Yield a report that also writes to TensorBoard, if `log.tensorboard` asks for that."""
    if not job.experiment.log.tensorboard:
        yield report
        return
    module = import_extra("torch.utils.tensorboard", "tensorboard", "log.tensorboard")
    with ExitStack() as stack:
        writers = []
        keys = []

        def log(event: Event) -> None:
            if event["event"] == "start":  # only now is the folder this run's
                writer = module.SummaryWriter(job.out / "tensorboard", purge_step=event["done"] + 1)
                writers.append(stack.enter_context(closing(writer)))
                keys.extend(scalars(event["task"]))
            elif event["event"] in ("round", "scored", "stage"):
                prefix = f"after {event['name']}/" if "name" in event else ""
                step = event.get("round", job.experiment.rounds)
                for key in keys:
                    if event.get(key) is not None:
                        writers[0].add_scalar(prefix + key, event[key], step)
                writers[0].flush()
            report(event)

        yield log
