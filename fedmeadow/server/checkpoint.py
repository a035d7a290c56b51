"""All that the server must remember between rounds, as one value in one file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedmeadow.common.arrays import Arrays, nest, unnest
from fedmeadow.common.storage import Format

_FORMAT = Format("checkpoint", 1)


@dataclass(frozen=True)
class Checkpoint:
    round: int
    model: Arrays
    methods: Arrays  # every part's state, as METHOD/NAME
    accepted: dict[str, int]
    # What it was trained from: the experiment by dotted key, and a digest of the data.
    settings: dict[str, object]
    data_digest: str
    sites: dict[str, Any] | None = None  # the `Membership` of a deployment

    def save(self, path: Path) -> None:
        arrays = nest("model/", self.model) | nest("methods/", self.methods)
        details = {k: v for k, v in vars(self).items() if k not in ("model", "methods")}
        _FORMAT.write(path, arrays, details | {"order": list(self.model)})

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays, details = _FORMAT.read(path)
        model = {name: arrays[f"model/{name}"] for name in details.pop("order")}
        return cls(model=model, methods=unnest("methods/", arrays), **details)
