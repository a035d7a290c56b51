"""What a completed run must say: whose updates its model lacks, and what its scores hide."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from fedmeadow.common.notices import Notice, Notices
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.summary import Summary
from fedmeadow.common.text import list_failures, some
from fedmeadow.server.store.ledger import Missed
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.registry import make_parts


def disclose(summary: Summary, federation: FederationInfo, earlier: Iterable[Notice]) -> None:
    """Give a summary its notices: the `earlier` ones, and those that follow from its scores."""
    notices = Notices()
    notices.caveat(*first_caveats(summary, federation))
    notices.extend(earlier)
    notices.warning(*_warnings(summary, federation))
    summary.disclose(notices)


def never_trained(
    federation: FederationInfo,
    parts: Sequence[Part],
    accepted: Mapping[str, int],
    missed: Mapping[str, Missed],
) -> Iterator[str]:
    """Yield a caveat that names the clients of which the model has no update at all."""
    if not federation.experiment.rounds or any(part.declares.pools_data for part in parts):
        return
    idle = [name for name in federation.limits if name not in accepted]
    lost = federation.census.lost_cells(accepted, idle, "train")
    # That a small share of many made-up clients is drawn is the experiment, not a fault.
    reasons = {
        name: missed[name].reason if name in missed else "it was never drawn"
        for name in idle
        if name in missed or federation.has_sites or lost
    }
    if reasons:
        classes = f" No round saw the classes {some(lost, 10)}." if lost else ""
        yield f"{some(sorted(reasons))} never trained. {list_failures(reasons)}.{classes}"


def missed_rounds(accepted: Mapping[str, int], missed: Mapping[str, Missed]) -> Iterator[str]:
    """Yield a caveat that names the clients which trained, but were missing from some rounds."""
    reasons = {}
    for name, gap in missed.items():
        if name in accepted:
            rounds = "1 round" if gap.rounds == 1 else f"{gap.rounds} rounds"
            reasons[f"{name} in {rounds}"] = gap.reason
    if reasons:
        yield f"The model lacks the updates of {list_failures(reasons)}."


def first_caveats(summary: Summary, federation: FederationInfo) -> Iterator[str]:
    """Yield what the scores show to be wrong with the data. It is said before all else."""
    if federation.has_sites:
        described = summary.to_json()
        yield from federation.task.scoring.caveats(described, described["clients"])


def _warnings(summary: Summary, federation: FederationInfo) -> Iterator[str]:
    experiment = federation.experiment
    presenter = presenter_of(summary.task)
    yield from presenter.warnings(summary, summary.clients if federation.has_sites else ())
    for client in summary.outliers:
        yield (
            f"The updates of {client.name} lay far from the others' in {client.far} of "
            f"{client.rounds} rounds, at {client.ratio:.1f} times the usual distance. Its data may "
            "be wrong, different or much larger."
        )
    parts = make_parts(experiment.method, experiment.options)
    personalises = any(part.personalises for part in parts)
    yield from presenter.run_warnings(summary, experiment.evaluate, personalises)
    has_personal_files = personalises or federation.real
    if federation.has_sites and has_personal_files and experiment.personal.masks(is_site=True):
        yield from presenter.mask_warnings(_lacking(federation))


def _lacking(federation: FederationInfo) -> dict[str, list[str]]:
    """Return, for each site, the task's cells that only other sites have trained on."""
    trained = federation.class_counts("train")
    cells = [(cell, name) for cell, name in enumerate(federation.task.cells) if trained[cell]]
    return {
        site: [name for cell, name in cells if cell not in federation.counts[site].train]
        for site in sorted(federation.limits.keys() & federation.counts.keys())
    }
