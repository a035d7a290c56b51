"""The methods by name, and which of them can work together."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from itertools import combinations
from typing import TYPE_CHECKING, Any

from fedmeadow.common.config.settings import Experiment, validate
from fedmeadow.common.errors import InputError, explain, suggest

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
    "fedloge": "fedloge:FedLoGe",
    "prior": "prior:Prior",
    "balanced-softmax": "balanced_softmax:BalancedSoftmax",
    "fedlc": "fedlc:FedLC",
    "fedetf": "fedetf:FedETF",
    "fedbabu": "fedbabu:FedBABU",
    "fedrep": "fedrep:FedRep",
    "fedrod": "fedrod:FedRoD",
    "ditto": "ditto:Ditto",
    "creff": "creff:CReFF",
    "scaffold": "scaffold:Scaffold",
    "fednova": "fednova:FedNova",
    "fedpw": "fedpw:FedPW",
    "qfedavg": "qfedavg:QFedAvg",
    "afl": "afl:AFL",
    "fedheal": "fedheal:FedHEAL",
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
ENTRY_POINTS = "fedmeadow.methods"


@cache
def installed_methods() -> "dict[str, EntryPoint]":
    """Those of other packages. They cannot take the name of one of ours, or of a table."""
    taken = {*METHODS, *Experiment.model_fields}
    return {one.name: one for one in entry_points(group=ENTRY_POINTS) if one.name not in taken}


def is_method(name: str) -> bool:
    return name in METHODS or (name not in Experiment.model_fields and name in installed_methods())


def method_names() -> list[str]:
    return [*METHODS, *sorted(installed_methods())]


def split_method(method: str) -> list[str]:
    names = [name.strip().lower() for name in method.split("+")]
    for name in names:
        if not is_method(name):
            near = suggest(name, method_names())
            raise InputError(f"Unknown method '{name}' in '{method}'. {near}")
    return names


def part_class(name: str) -> "type[Part]":
    if name not in METHODS:
        return _load(installed_methods()[name])
    module, attribute = METHODS[name].split(":")
    found: type[Part] = getattr(
        import_module(f"fedmeadow.strategies.algorithms.{module}"), attribute
    )
    return found


def _load(entry: EntryPoint) -> "type[Part]":
    from fedmeadow.strategies.contract.part import Part

    try:
        found = entry.load()
    except Exception as error:
        raise InputError(
            f"The method '{entry.name}' cannot be loaded from {entry.value}: {explain(error)}"
        ) from error
    if not re.fullmatch(r"[a-z0-9_-]+", entry.name):
        raise InputError(f"'{entry.name}' cannot name a method. Use a to z, digits and dashes.")
    named = getattr(found, "name", None) == entry.name
    if not (named and isinstance(found, type) and issubclass(found, Part)):
        raise InputError(f'{entry.value} must be a subclass of Part with name = "{entry.name}".')
    return found


def make_part(name: str, options: object) -> "Part":
    kind = part_class(name)
    return kind(validate(kind.Options, options, f"{name}."))


def make_parts(method: str, options: Mapping[str, Any]) -> "list[Part]":
    parts = [make_part(name, options.get(name, {})) for name in split_method(method)]
    check_composition(parts)
    for part in parts:
        part.companions = parts
    return parts


def conflict(first: "Part", second: "Part") -> str | None:
    """Why these two cannot work together."""
    shared = sorted(f"both set {slot.value}" for slot in first.slots & second.slots)
    return first.objects_to(second) or second.objects_to(first) or next(iter(shared), None)


def check_composition(parts: "Sequence[Part]") -> None:
    from fedmeadow.strategies.contract.claims import check_claims

    for part in parts:
        check_claims(part)
    for first, second in combinations(parts, 2):
        if first.name == second.name:
            raise InputError(f"The method '{first.name}' is named twice.")
        if reason := conflict(first, second):
            raise InputError(
                f"'{first.name}' and '{second.name}' cannot be combined: {reason}. Choose one."
            )


def has_sub_models(parts: "Sequence[Part]") -> bool:
    from fedmeadow.strategies.contract.part import policy_of

    return policy_of(parts) is not None


def check_needs(parts: "Sequence[Part]", experiment: Experiment, real: bool = False) -> None:
    """What the methods need of the experiment, and the experiment of the methods."""
    if not (has_sub_models(parts) or experiment.model.is_uniform):
        raise InputError(
            "model.name and model.widths give the clients different or narrow models. Add "
            "'heterofl' or 'fedrolex' to the method."
        )
    for part in parts:
        part.require(experiment, real)


def parts_to_json(parts: "Sequence[Part]") -> str:
    return json.dumps({part.name: part.options.model_dump() for part in parts})


def parts_from_json(text: str) -> "list[Part]":
    options = json.loads(text)
    return make_parts("+".join(options), options) if options else []
