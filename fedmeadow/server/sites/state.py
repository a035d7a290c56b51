"""What the server knows of each real site at this moment, for whoever watches the run."""

from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel


class SiteState(BaseModel, frozen=True):
    state: Literal["idle", "working", "loading", "absent", "not joined"]
    task: str | None = None  # that the server awaits
    awaited_since: float | None = None  # like `last_reply`, in seconds since 1970
    last_reply: float | None = None
    reason: str | None = None  # why it is absent or was refused


# Another thread calls it, so it copies whatever it iterates over.
SiteStates = Callable[[], dict[str, SiteState]]
Watch = Callable[[SiteStates], None]
