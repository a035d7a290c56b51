"""Why a faster executor was not used. A worker has no terminal, so its node sends these along."""

_pending: dict[str, None] = {}


def remark(text: str) -> None:
    _pending[text] = None


def take_remarks() -> list[str]:
    texts = list(_pending)
    _pending.clear()
    return texts
