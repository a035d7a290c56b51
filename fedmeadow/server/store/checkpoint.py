"""All that the server must remember between rounds, as one value in one file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fedmeadow.common.arrays import Arrays, nest, unnest
from fedmeadow.common.config.upgrade import upgraded_settings
from fedmeadow.common.storage import Format
from fedmeadow.server.store.ledger import Ledger

_FORMAT = Format("checkpoint", 4)


class _Header(BaseModel):
    model_config = ConfigDict(extra="forbid")

    round: int
    order: list[str]
    accepted: dict[str, int]
    settings: dict[str, object]
    data_digest: str
    sites: dict[str, Any] | None = None
    arrangement: str = ""
    code: dict[str, str] = {}
    ledger: Ledger | None = None
    log: list[int] | None = None
    best: tuple[int, float] | None = None
    counts_patients: bool = False
    units: tuple[float, float] | None = None


@dataclass(frozen=True)
class Best:
    """The round that `evaluate.select` would release."""

    round: int
    score: float
    model: Arrays
    methods: Arrays


@dataclass(frozen=True)
class Checkpoint:
    """The server's state after a round, with what it was trained from."""

    round: int
    model: Arrays
    methods: Arrays  # every part's state, as METHOD/NAME
    accepted: dict[str, int]
    # What it was trained from: the experiment by dotted key, and a digest of the data.
    settings: dict[str, object]
    data_digest: str
    sites: dict[str, Any] | None = None  # the `Membership` of a deployment
    # Format 1 lacks the rest.
    arrangement: str = ""  # a digest of the data's splits, and its names of classes and sites
    code: dict[str, str] = field(default_factory=dict)  # digests of the code that is not ours
    ledger: Ledger | None = None
    log: list[int] | None = None  # the checksum of each round's line of metrics
    best: Best | None = None
    # Whether a table's encoding has its floor on patients. Before format 4 that was on rows.
    counts_patients: bool = False
    units: tuple[float, float] | None = None  # of the target, if the clients were asked for them

    def save(self, path: Path) -> None:
        """Write the file, in place of any earlier one."""
        arrays = nest("model/", self.model) | nest("methods/", self.methods)
        details = {k: v for k, v in vars(self).items() if k not in ("model", "methods", "best")}
        header = _Header(**details, order=list(self.model))
        best = self.best
        if best:
            arrays |= nest("best/model/", best.model) | nest("best/methods/", best.methods)
            header.best = (best.round, best.score)
        _FORMAT.write(path, arrays, header.model_dump())

    @property
    def encodes_as_0_3(self) -> bool:
        """Whether it is of a table, and must go on with the encoding of that release."""
        return self.settings.get("data.kind") == "table" and not self.counts_patients

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a checkpoint of any format, or raise InputError if it is damaged."""
        arrays, details = _FORMAT.read(path)
        try:  # no checksum covers the header of format 1
            header = dict(_Header.model_validate(details))
            model = {name: arrays[f"model/{name}"] for name in header.pop("order")}
            best = header["best"]
            if best:
                chosen = {name: arrays[f"best/model/{name}"] for name in model}
                header["best"] = Best(best[0], best[1], chosen, unnest("best/methods/", arrays))
        except (KeyError, ValidationError):
            raise _FORMAT.damaged(path, "its header is not valid") from None
        header["settings"] = upgraded_settings(header["settings"])
        return cls(model=model, methods=unnest("methods/", arrays), **header)
