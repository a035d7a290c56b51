"""Takes out of a comparison the runs whose scores mean something else than the others'."""

from collections.abc import Sequence

from pydantic import ValidationError

from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.text import some
from fedmeadow.experiments.comparison import Row, fail
from fedmeadow.server.events import Report
from fedmeadow.server.store.checkpoint import Checkpoint


def leave_out_other_data(rows: Sequence[Row], report: Report) -> None:
    """Between runs, a site may change its data or another may come. The latest run's counts."""
    from fedmeadow.server.sites.register import Membership  # loads Flower

    alike: dict[int, list[tuple[float, Row, int, set[tuple[str, str]]]]] = {}
    for row in rows:
        for seed, (folder, _) in list(row.runs.items()):
            try:
                sites = Membership.model_validate(Checkpoint.load(folder.checkpoint).sites)
            except (InputError, ValidationError):
                del row.runs[seed]
                fail(row, f"{row.label}, seed {seed}: no checkpoint names its sites.", report)
                continue
            held = {(name, info.data_digest) for name, info in sites.infos.items()}
            run = folder.summary.stat().st_mtime, row, seed, held
            alike.setdefault(sites.image_size, []).append(run)  # a digest depends on that size
    for runs in alike.values():
        *_, latest = max(runs, key=lambda run: run[0])
        for _, row, seed, held in runs:
            others = sorted({name for name, _ in held ^ latest})
            if others:
                del row.runs[seed]
                why = f"the latest run had other data at {some(others)}"
                fail(row, f"{row.label}, seed {seed}: {why}.", report)


def leave_out_other_coverage(rows: Sequence[Row], report: Report) -> None:
    """A score that has lost a client which like runs cover is not comparable with theirs."""
    alike: dict[tuple[int, str], list[tuple[Row, set[str]]]] = {}
    for row in rows:
        limits = str(row.jobs[0].experiment.model.limits)  # these leave clients out on purpose
        for seed, (_, summary) in row.runs.items():
            if summary.value(presenter_of(summary.task).basic.key) is not None:
                alike.setdefault((seed, limits), []).append((row, set(summary.unscored)))
    for (seed, _), runs in sorted(alike.items()):
        for row, own in runs:
            lacking = own - set.intersection(*(other for _, other in runs))
            if lacking:
                del row.runs[seed]
                why = f"its scores leave out {some(sorted(lacking))}, and the other runs' do not"
                fail(row, f"{row.label}, seed {seed}: {why}.", report)
