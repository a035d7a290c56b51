"""A client's private arrays, on its own disk.

There is a file for each round that wrote one. The server names the last round it accepted, so a
reply that was lost, late or refused leaves no trace, and a resumed run finds the right version.
"""

from dataclasses import dataclass
from pathlib import Path

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import InputError
from fedmeadow.common.storage import Format

_FORMAT = Format("client state", 1)
_DATA_FORMAT = Format("data record", 1)


@dataclass(frozen=True)
class PrivateState:
    folder: Path

    def load(self, version: int) -> Arrays:
        """Version 0 is the empty state. A lost file is an error, never a fresh start."""
        return _FORMAT.read(self._path(version))[0] if version else {}

    def save(self, version: int, arrays: Arrays, accepted: int) -> None:
        _FORMAT.write(self._path(version), arrays, {})
        for file in self.folder.glob("state-*.safetensors"):
            # Later versions stay: this may be a process that hung while another went on.
            number = file.stem.removeprefix("state-")
            if number.isdigit() and version > int(number) != accepted:
                file.unlink(missing_ok=True)

    def hold_to(self, data_digest: str) -> None:
        """A SuperNode reads its data anew for every message, so it would not notice a change."""
        file = self.folder / "data.safetensors"
        if not file.exists():
            _DATA_FORMAT.write(file, {}, {"digest": data_digest})
        elif _DATA_FORMAT.read(file)[1]["digest"] != data_digest:
            raise InputError("Its data has changed since this run began.")

    def _path(self, version: int) -> Path:
        return self.folder / f"state-{version}.safetensors"
