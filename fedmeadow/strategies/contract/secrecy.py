"""Which methods can do with sums alone, as `privacy.secure` asks."""

from collections.abc import Sequence

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.strategies.contract.part import Part, SubModelPolicy, overrides


def needs_single_updates(part: Part) -> str | None:
    """Why it cannot run under `privacy.secure`."""
    reasons = {
        "it pools all data at one client": part.pools_data,
        "its clients train different models, so a part of one may be a single client's": isinstance(
            part, SubModelPolicy
        ),
        "it must compare the clients' updates with each other": overrides(part, "make_reducer"),
        "it weighs each update by what the other clients sent": part.needs_cohort,
        "it reads each client's model": part.reads_models,
        "it checks what each client reports": overrides(part, "check"),
        "it weighs each update on the server": overrides(part, "weight")
        and not part.weighs_at_client,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def check_secrecy(parts: Sequence[Part], experiment: Experiment) -> None:
    for part in parts if experiment.privacy.secure else ():
        reason = needs_single_updates(part)
        if reason:
            raise InputError(
                f"'{part.name}' cannot be used with privacy.secure: {reason}, and the server gets "
                "only sums."
            )
