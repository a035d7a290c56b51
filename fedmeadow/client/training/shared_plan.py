"""One plan passes through every method's hands, and none may undo another's choice in silence."""

from typing import Any

from fedmeadow.common.errors import ExperimentError
from fedmeadow.common.training.plan import Plan

_EXCLUSIVE = {
    "criterion": "the loss",
    "offset": "the logits' offset",
    "mask": "the logits' mask",
    "classify": "the classifier",
    "groups": "the parameters to train",
    "terms": "the loss terms",
    "corrections": "the gradient's corrections",
}


class SharedPlan(Plan):
    """A method may replace what an earlier one set only after reading it, and so building on it.

    Slots refuse such pairs before a run starts, but only if both methods declare them.
    """

    editor = ""  # the method whose turn it is; none while the plan is carried out

    def hand_to(self, method: str) -> None:
        vars(self).setdefault("_authors", {})
        for name in _EXCLUSIVE:  # a list is filled in place, without being set
            if self.editor and isinstance(vars(self)[name], list) and vars(self)[name]:
                vars(self)["_authors"].setdefault(name, self.editor)
        self.editor = method
        self._read = set[str]()


def _guard(name: str) -> property:
    def read(plan: SharedPlan) -> Any:
        if plan.editor:
            plan._read.add(name)
        return vars(plan)[name]

    def write(plan: SharedPlan, value: Any) -> None:
        if plan.editor:
            author = vars(plan)["_authors"].setdefault(name, plan.editor)
            if author != plan.editor and name not in plan._read:
                raise ExperimentError(
                    f"'{author}' and '{plan.editor}' cannot be combined: both set "
                    f"{_EXCLUSIVE[name]}. Choose one, or build one on `local.plan.{name}`."
                )
        vars(plan)[name] = value

    return property(read, write)


for _name in _EXCLUSIVE:
    setattr(SharedPlan, _name, _guard(_name))
