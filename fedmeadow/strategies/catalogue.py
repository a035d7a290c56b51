"""The table of methods that `fedmeadow methods` prints, and the manual holds."""

import sys

from fedmeadow.common.errors import InputError
from fedmeadow.strategies.contract.composition import conflict
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.registry import make_part, method_names


def method_table() -> str:
    """In Markdown, which reads well enough on a terminal."""
    parts = []
    broken = []
    for name in method_names():
        try:
            parts.append(make_part(name, {}))
        except InputError as error:
            broken.append(f"| `{name}` | {error} | |")
    lines = ["| Method | What it is | Refused with |", "|---|---|---|"]
    for part in parts:
        refused = (other.name for other in parts if other is not part and conflict(part, other))
        lines.append(f"| `{part.name}` | {_gist(part)} | {', '.join(refused)} |")
    return "\n".join(lines + broken)


def _gist(part: Part) -> str:
    """The first line of its class's own docstring, or else of its file's."""
    text = vars(type(part))["__doc__"] or sys.modules[type(part).__module__].__doc__ or ""
    return text.partition("\n")[0].replace("|", "\\|")
