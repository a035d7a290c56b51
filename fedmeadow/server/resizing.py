"""How a run whose `rounds` were changed differs from one that had this length from the start."""

from collections.abc import Iterator

from fedmeadow.common.config.settings import Experiment
from fedmeadow.server.job import planned_rounds
from fedmeadow.server.store.checkpoint import Checkpoint


def resizing_caveats(
    experiment: Experiment, resumed: Checkpoint, released_round: int
) -> Iterator[str]:
    """Yield the caveats. `released_round` is 0 if the run has released nothing yet."""
    evaluate = experiment.evaluate
    if evaluate.sealed is True and 0 < released_round < experiment.rounds:
        yield f"The sealed test set was scored after round {released_round}, and training went on."
    if resumed.best and not evaluate.is_due(resumed.best.round, experiment.rounds):
        yield (
            f"Round {resumed.best.round} can be selected only because the shorter run scored it at "
            "its end, so this may not be the model of a run that was this long from the start."
        )
    if evaluate.selects and _missed_last_rounds(experiment, resumed):
        yield (
            "The last rounds were not all scored when they were trained, so evaluate.select could "
            "not choose among them."
        )
    # The first round has the full rate, whatever the length.
    if experiment.train.schedule == "cosine" and resumed.round > 1:
        yield (
            f"The cosine schedule was laid out anew after round {resumed.round}, so this is not "
            "the model of a run that was this long from the start."
        )


def _missed_last_rounds(experiment: Experiment, resumed: Checkpoint) -> bool:
    """Return whether a round that is now due to be scored was trained when it was not."""
    is_due = experiment.evaluate.is_due
    planned = planned_rounds(resumed)
    trained = range(1, resumed.round + 1)
    return any(is_due(n, experiment.rounds) and not is_due(n, planned) for n in trained)
