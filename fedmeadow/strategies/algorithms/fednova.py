"""The method `fednova`."""

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.training.plan import EFFECTIVE_STEPS
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Round, Update


def _steps(update: Update) -> float:
    return update.number(EFFECTIVE_STEPS, least=0.5)


class FedNova(Part):
    """FedNova (Wang et al., 2020): average the deltas per step, so more steps buy no more say."""

    name = "fednova"
    declares = Declaration(
        tasks=ANY_TASK,
        why_not_private="it weighs clients by their steps, which they do not report",
        weighs_at_client=True,
        needs_sgd="it takes a delta for a sum of equal gradient steps",
    )
    slots = frozenset({Slot.WEIGHTS})

    def weight(self, update: Update) -> float:
        return update.samples / _steps(update)

    def correct(self, delta: Arrays, round_: Round) -> Arrays:
        """Turn the mean that is weighted by p / a into (sum of p a) * (sum of p delta / a)."""
        summed = round_.summed
        if summed:
            scale = summed.metrics[EFFECTIVE_STEPS] * summed.weight / summed.samples
        else:
            total = sum(update.samples for update in round_.updates)
            mean_steps = sum(update.samples * _steps(update) for update in round_.updates) / total
            scale = mean_steps * sum(map(self.weight, round_.updates)) / total
        return {name: scale * change for name, change in delta.items()}
