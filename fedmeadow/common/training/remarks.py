"""Why a faster executor was not used. A worker has no terminal, so its node sends these along."""

_pending: dict[str, None] = {}


def remark(text: str) -> None:
    """Keep a remark, once, until the node's next reply."""
    _pending[text] = None


def take_remarks() -> list[str]:
    """Return the remarks that have been made since the last call."""
    texts = list(_pending)
    _pending.clear()
    return texts
