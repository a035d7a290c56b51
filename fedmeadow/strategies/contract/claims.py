"""Some hooks run only if their part claims a slot or sets a flag. One that cannot is refused."""

from collections.abc import Callable
from typing import Any

from fedmeadow.common.errors import InputError
from fedmeadow.strategies.contract.part import Part, Slot, overrides

# Each such hook's slots, and whether it needs `needs_cohort` too.
_NEEDS = {
    "make_reducer": ([Slot.WEIGHTS, Slot.COMBINE], False),
    "coefficients": ([Slot.WEIGHTS], True),
    "combine": ([Slot.COMBINE], True),
    "step": ([Slot.STEP], False),
    "personalise": ([Slot.PERSONAL], False),
}
# A part that overrides the second is asked for the first, slot or no slot.
_IN_PLACE_OF_SLOT = {"coefficients": "weight", "personalise": "personalises"}


def check_claims(part: Part) -> None:
    for hook in _NEEDS:
        if overrides(part, hook) and (missing := _missing(part, hook)):
            raise InputError(
                f"The method '{part.name}' defines `{hook}`, which would never run. In "
                f"{type(part).__name__}, {' and '.join(missing)}."
            )


def _missing(part: Part, hook: str) -> list[str]:
    (needed, needs_cohort) = _NEEDS[hook]
    missing = []
    excused = hook in _IN_PLACE_OF_SLOT and overrides(part, _IN_PLACE_OF_SLOT[hook])
    if not (excused or _may_claim(part, hook, "slots", set(needed).issubset)):
        missing.append(f"add {' and '.join(f'Slot.{slot.name}' for slot in needed)} to `slots`")
    if needs_cohort and not _may_claim(part, hook, "needs_cohort", bool):
        missing.append("set `needs_cohort = True`")
    return missing


def _may_claim(part: Part, hook: str, attribute: str, claims: Callable[[Any], bool]) -> bool:
    """Also true where the hook is off on purpose: by an option, or in a subclass."""
    if attribute in vars(part):
        return True
    author = next(kind for kind in type(part).__mro__ if hook in vars(kind))
    values = (getattr(kind, attribute, ()) for kind in (type(part), author))
    return any(hasattr(value, "__get__") or claims(value) for value in values)  # a property
