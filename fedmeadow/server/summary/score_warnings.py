"""What a run's scores would hide from a quick reader: about its models, and about its sites."""

from collections.abc import Iterator

from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.summary import Summary
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.registry import make_parts


def first_caveats(summary: Summary, federation: FederationInfo) -> Iterator[str]:
    """Yield what the scores show to be wrong with the data. It is said before all else."""
    if federation.has_sites:
        described = summary.to_json()
        yield from federation.task.scoring.caveats(described, described["clients"])


def run_warnings(summary: Summary, federation: FederationInfo) -> Iterator[str]:
    """Yield the warnings of a completed run."""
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
