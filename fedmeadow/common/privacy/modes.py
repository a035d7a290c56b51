"""What each mode of `[privacy]` denies. A feature names what it needs, and never a mode."""

from enum import Enum, auto

from fedmeadow.common.config.privacy_table import Privacy
from fedmeadow.common.errors import InputError


class Need(Enum):
    """What a feature must get from the clients."""

    SINGLE_UPDATES = auto()  # each client's update, and not only their sum
    CLIENT_FIGURES = auto()  # each client's own counts, scores or sums
    EXACT_TOTALS = auto()  # a total with no noise, which no budget has counted


def require(privacy: Privacy, need: Need, refusal: str) -> None:
    """Raise InputError with the words of `refusal` if these settings deny that need."""
    is_denied = {
        Need.SINGLE_UPDATES: privacy.secure,
        Need.CLIENT_FIGURES: privacy.hides_clients,
        Need.EXACT_TOTALS: bool(privacy.epsilon),
    }
    if is_denied[need]:
        raise InputError(refusal)


def check_describable(privacy: Privacy) -> None:
    """Raise InputError for a budget, under which a cohort cannot be described."""
    require(
        privacy,
        Need.EXACT_TOTALS,
        "A description has no noise, so privacy.epsilon would not cover it. Set "
        "privacy.epsilon = 0 for this command if the sites allow that, with privacy.secure = true "
        "to get only totals. Otherwise write data.columns from knowledge of the field.",
    )


def mode_in_words(privacy: Privacy) -> str:
    """Return the clauses that end a sentence about a run, or nothing without `[privacy]`."""
    words = ", with secure sums" if privacy.secure else ""
    if privacy.epsilon:
        words += f", at epsilon {privacy.epsilon:g} for each {privacy.unit}"
    return words
