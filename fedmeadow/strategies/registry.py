"""The methods by name, and which of them can work together."""

import json
from collections.abc import Mapping, Sequence
from importlib import import_module
from itertools import combinations
from typing import TYPE_CHECKING, Any

from fedmeadow.common.config import GENERATOR, Experiment, validate
from fedmeadow.common.errors import InputError, suggest

if TYPE_CHECKING:
    from fedmeadow.strategies.part import Part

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
}


def split_method(method: str) -> list[str]:
    names = [name.strip().lower() for name in method.split("+")]
    for name in names:
        if name not in METHODS:
            raise InputError(f"Unknown method '{name}' in '{method}'. {suggest(name, METHODS)}")
    return names


def part_class(name: str) -> "type[Part]":
    module, attribute = METHODS[name].split(":")
    found: type[Part] = getattr(import_module(f"fedmeadow.strategies.methods.{module}"), attribute)
    return found


def make_part(name: str, options: object) -> "Part":
    kind = part_class(name)
    return kind(validate(kind.Options, options, f"{name}."))


def make_parts(method: str, options: Mapping[str, Any]) -> "list[Part]":
    parts = [make_part(name, options.get(name, {})) for name in split_method(method)]
    check_composition(parts)
    return parts


def check_composition(parts: "Sequence[Part]") -> None:
    for first, second in combinations(parts, 2):
        if first.name == second.name:
            raise InputError(f"The method '{first.name}' is named twice.")
        shared = sorted(f"both set {slot.value}" for slot in first.slots & second.slots)
        if reason := first.objects_to(second) or second.objects_to(first) or next(iter(shared), ""):
            raise InputError(
                f"'{first.name}' and '{second.name}' cannot be combined: {reason}. Choose one."
            )


def has_dealer(parts: "Sequence[Part]") -> bool:
    from fedmeadow.strategies.part import dealer_of

    return dealer_of(parts) is not None


def check_needs(parts: "Sequence[Part]", experiment: Experiment, real: bool = False) -> None:
    """What the methods need of the experiment, and the experiment of the methods."""
    if not (has_dealer(parts) or experiment.model.is_uniform):
        raise InputError(
            "model.name and model.widths give the clients different or narrow models. Add "
            "'heterofl' or 'fedrolex' to the method."
        )
    for part in (part for part in parts if part.pools_data and real):
        raise InputError(f"'{part.name}' pools all data, so it runs in simulation only.")
    proxy = experiment.distill.proxy
    for part in (part for part in parts if part.uses_proxy):
        if not proxy or (proxy == GENERATOR and not part.reads_models):
            other = f', or to "{GENERATOR}"' if part.reads_models else ""
            raise InputError(
                f"'{part.name}' needs proxy images. Set distill.proxy to any source of unlabelled "
                f"images{other}."
            )
        if proxy in experiment.data.sources:
            raise InputError(
                "distill.proxy is also in data.source, but the server must not see the clients' "
                "examples. Choose other images."
            )


def parts_to_json(parts: "Sequence[Part]") -> str:
    return json.dumps({part.name: part.options.model_dump() for part in parts})


def parts_from_json(text: str) -> "list[Part]":
    options = json.loads(text)
    return make_parts("+".join(options), options) if options else []
