"""What a client tells the server of itself, beside its answers: its data, its scores, its failures.

`disclosure_for` chooses the case once, from the experiment that the client is sent.
"""

import hmac
import os
from collections.abc import Callable

from fedmeadow.common.config.privacy_table import Privacy
from fedmeadow.common.errors import (
    CellError,
    DeclarationError,
    InputError,
    NotFiniteError,
    RunError,
)
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol.handshake import Roster, SiteInfo
from fedmeadow.common.protocol.messages import ReleaseReply

SiteKey = Callable[[], bytes]  # returns a site's own secret, which it makes on first use


class Disclosure:
    """What a client tells without `[privacy]`, where the server gets its counts and scores.

    Attributes:
        is_declared: Whether a budget covers the description of the data, its size and its groups.
    """

    is_declared = False

    def split_secret(self, key: SiteKey) -> int:
        """Return the secret from which a site draws its splits, or 0 to draw them by the seed."""
        return 0

    def of_site(self, info: SiteInfo, key: SiteKey, run: str, spec: ModelSpec) -> SiteInfo:
        """Return what leaves of a site's description. `spec` is the model of its data."""
        return info

    def of_roster(self, roster: Roster) -> Roster:
        """Return what the server gets of a simulation's roster."""
        return roster

    def of_release(self, reply: ReleaseReply) -> ReleaseReply:
        """Return what leaves, outside a secure sum, of a client's scores of the released model."""
        return reply

    def may_quote(self, error: Exception) -> bool:
        """Say whether the words of an error in a site's data or model may leave it."""
        return isinstance(error, NotFiniteError)

    def of_failure(self, error: Exception) -> str:
        """Return what a site says in place of those words."""
        if isinstance(error, CellError):
            return "A cell of its table is no clear number."
        if isinstance(error, DeclarationError):
            return "Its values do not fit data.columns."
        if isinstance(error, InputError):
            return "Its data cannot be read, or does not fit the experiment."
        if isinstance(error, RunError):
            return "It failed."
        if isinstance(error, OSError) and error.errno:
            return f"Its system refused: {os.strerror(error.errno)}."
        return f"It met an unexpected {type(error).__name__}."


class _Withheld(Disclosure):
    """With secure sums, a client keeps its counts and scores to itself."""

    def of_site(self, info: SiteInfo, key: SiteKey, run: str, spec: ModelSpec) -> SiteInfo:
        """Under the site's own key, a digest shows that the data has changed, and nothing else."""
        withheld = {
            "samples": 0 if info.samples == 0 else None,
            "counts": None,
            "data_digest": _keyed(key, info.data_digest).hex(),
            "arrangement": _keyed(key, info.arrangement).hex(),
        }
        return info.model_copy(update=withheld)

    def of_roster(self, roster: Roster) -> Roster:
        # Under a budget a client without examples takes part too, and sends noise.
        idle = set() if roster.declared else roster.samples.keys() - roster.active
        samples = {name: 0 if name in idle else None for name in roster.samples}
        return roster.model_copy(update={"samples": samples, "counts": {}})

    def of_release(self, reply: ReleaseReply) -> ReleaseReply:
        return ReleaseReply({})

    def may_quote(self, error: Exception) -> bool:
        return False

    def of_failure(self, error: Exception) -> str:
        """Even the kind of a failure can depend on one example."""
        return "It failed."


class _SecretlySplit(_Withheld):
    """Under a budget, with which a release up to 0.3 has described the site already."""

    def split_secret(self, key: SiteKey) -> int:
        """In a split by class, or by a known seed, one example decides which others train."""
        return int.from_bytes(_keyed(key, "splits"))


class _Declared(_SecretlySplit):
    """Under a budget, the description is the same whichever examples the site holds."""

    is_declared = True

    def of_site(self, info: SiteInfo, key: SiteKey, run: str, spec: ModelSpec) -> SiteInfo:
        """In place of a digest of the data stands one that shows whether the site has its key."""
        declared = {
            "declared": True,
            "samples": None,
            "counts": None,
            "inputs": spec.inputs.as_report(),
            "grouped": False,
            "data_digest": _keyed(key, f"run {run}").hex(),
            "arrangement": "",
        }
        return info.model_copy(update=declared)


OPEN = Disclosure()


def disclosure_for(
    privacy: Privacy, began_earlier: Callable[[], bool] = lambda: False
) -> Disclosure:
    """Return what a client discloses under these settings.

    Args:
        privacy: The experiment's table.
        began_earlier: Says whether a release up to 0.3 began this run, under a budget, at the site.
    """
    if privacy.epsilon:
        return _SecretlySplit() if began_earlier() else _Declared()
    return _Withheld() if privacy.secure else OPEN


def _keyed(key: SiteKey, text: str) -> bytes:
    return hmac.digest(key(), text.encode(), "sha256")
