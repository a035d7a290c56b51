"""The methods by name: ours, and those that other packages install."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

from fedmeadow.common.config.settings import AUTO, Experiment, validate
from fedmeadow.common.errors import ExperimentError, InputError, explain, suggest

if TYPE_CHECKING:
    from fedmeadow.strategies.contract.part import Part

# Each class is imported on first use, so a mistyped name is refused without loading PyTorch.
METHODS = {
    "fedavg": "fedavg:FedAvg",
    "fedprox": "fedprox:FedProx",
    "fedavgm": "fedavgm:FedAvgM",
    "fedadam": "fedadam:FedAdam",
    "moon": "moon:Moon",
    "ccvr": "ccvr:CCVR",
    "lda": "lda:LDA",
    "ridge": "ridge:Ridge",
    "glm": "glm:GLM",
    "fedloge": "fedloge:FedLoGe",
    "prior": "prior:Prior",
    "balanced-softmax": "balanced_softmax:BalancedSoftmax",
    "class-weights": "class_weights:ClassWeights",
    "fedlc": "fedlc:FedLC",
    "virtual-images": "virtual_images:VirtualImages",
    "fedetf": "fedetf:FedETF",
    "fedbabu": "fedbabu:FedBABU",
    "fedrep": "fedrep:FedRep",
    "fedrod": "fedrod:FedRoD",
    "ditto": "ditto:Ditto",
    "creff": "creff:CReFF",
    "scaffold": "scaffold:Scaffold",
    "fednova": "fednova:FedNova",
    "feddyn": "feddyn:FedDyn",
    "fedsam": "fedsam:FedSAM",
    "fedbn": "fedbn:FedBN",
    "fedpw": "fedpw:FedPW",
    "qfedavg": "qfedavg:QFedAvg",
    "afl": "afl:AFL",
    "fedheal": "fedheal:FedHEAL",
    "median": "median:Median",
    "trimmed-mean": "trimmed_mean:TrimmedMean",
    "heterofl": "heterofl:HeteroFL",
    "fedrolex": "fedrolex:FedRolex",
    "fedfd": "fedfd:FedFD",
    "feddf": "feddf:FedDF",
    "fedmd": "fedmd:FedMD",
    "local": "local:LocalOnly",
    "central": "central:Central",
    "alignment": "alignment:Alignment",
    "diagnostics": "diagnostics:Diagnostics",
}
# Parts that a model runs before round 1. A site allows them by name, and no `method` lists them.
STEPS = {"patches": "patches:Patches", "pieces": "pieces:Pieces"}
USUAL_POLICY = "heterofl"  # for clients with unlike models, where the user names no other
ENTRY_POINTS = "fedmeadow.methods"


@cache
def installed_methods() -> "dict[str, EntryPoint]":
    """Return other packages' methods. None can take the name of one of ours, or of a table."""
    taken = {*METHODS, *STEPS, *Experiment.model_fields}
    entries = entry_points(group=ENTRY_POINTS)
    return {entry.name: entry for entry in entries if entry.name not in taken}


def is_method(name: str) -> bool:
    """Return whether a method of ours or of another package has this name."""
    is_ours = name in METHODS or name in STEPS
    return is_ours or (name not in Experiment.model_fields and name in installed_methods())


def method_names() -> list[str]:
    """Return the names of our methods, and then those of other packages."""
    return [*METHODS, *sorted(installed_methods())]


def split_method(method: str) -> list[str]:
    """Return the names that `+` joins. `auto` has none until the server has met the clients."""
    names = [name.strip().lower() for name in method.split("+")]
    if AUTO in names:
        if len(names) > 1:
            raise InputError(f"'{AUTO}' chooses all methods itself, so '{method}' cannot be used.")
        return []
    for name in names:
        if not is_method(name):
            near = suggest(name, [*method_names(), AUTO])
            raise ExperimentError(f"Unknown method '{name}' in '{method}'. {near}")
    return names


def has_outside_part(method: str) -> bool:
    """Return whether any part of the method comes from another package."""
    return any(name in installed_methods() for name in method.split("+") if name not in METHODS)


def part_class(name: str) -> "type[Part]":
    """Return the class of the method with this name."""
    ours = METHODS | STEPS
    if name not in ours:
        return _load(installed_methods()[name])
    return _our_class(ours[name])


@cache  # every client asks, in every round
def _our_class(place: str) -> "type[Part]":
    return cast("type[Part]", resolve_name(f"{__package__}.algorithms.{place}"))


def _load(entry: EntryPoint) -> "type[Part]":
    from fedmeadow.strategies.contract.part import Part

    try:
        found = entry.load()
    except Exception as error:
        raise ExperimentError(
            f"The method '{entry.name}' cannot be loaded from {entry.value}:", explain(error)
        ) from error
    if not re.fullmatch(r"[a-z0-9_-]+", entry.name):
        raise InputError(f"'{entry.name}' cannot name a method. Use a to z, digits and dashes.")
    named = getattr(found, "name", None) == entry.name
    if not (named and isinstance(found, type) and issubclass(found, Part)):
        raise InputError(f'{entry.value} must be a subclass of Part with name = "{entry.name}".')
    return found


def make_part(name: str, options: object) -> "Part":
    """Return one method with these options, once they are checked."""
    kind = part_class(name)
    return kind(validate(kind.Options, options, f"{name}."))


def make_parts(method: str, options: Mapping[str, Any]) -> "list[Part]":
    """Return the parts of a method such as "fedavg+ccvr", if they can work together.

    `options` has each one's table by its name.
    """
    names = split_method(method)  # first, so that a mistyped one is refused at once

    from fedmeadow.strategies.contract.composition import check_composition

    parts = [make_part(name, options.get(name, {})) for name in names]
    check_composition(parts)
    for part in parts:
        part.companions = parts
    return parts


def parts_to_json(parts: "Sequence[Part]") -> str:
    """Return the parts' names and options, as a request carries them."""
    return json.dumps({part.name: part.options.model_dump() for part in parts})


def parts_from_json(text: str) -> "list[Part]":
    """Return the parts that a request names."""
    options = json.loads(text)
    return make_parts("+".join(options), options) if options else []


def method_table() -> str:
    """Return the methods as a table in Markdown, for `fedmeadow methods` and the manual."""
    from fedmeadow.strategies.contract.composition import conflict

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


def _gist(part: "Part") -> str:
    """Return the first line of its class's own docstring, or else of its file's."""
    text = vars(type(part))["__doc__"] or sys.modules[type(part).__module__].__doc__ or ""
    return text.partition("\n")[0].replace("|", "\\|")
