"""Notes from code that has no run to record them in."""

import logging
from functools import lru_cache

from fedmeadow.common.text import printable


@lru_cache(maxsize=256)
def tell(note: str) -> None:
    """Once in a process. Unless the program has set logging up, it goes to standard error."""
    logging.getLogger("fedmeadow").warning(printable(note, 2000))
