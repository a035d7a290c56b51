"""A client's private arrays, on its own disk.

There is a file for each round that wrote one. The server names the last round it accepted, so a
reply that was lost, late or refused leaves no trace, and a resumed run finds the right version.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import ExperimentError, InputError, RunError
from fedmeadow.common.storage import Format, checksum_of

_FORMAT = Format("client state", 2)
_DATA_FORMAT = Format("data record", 2)


class StorageError(RunError):
    """A client could not read or write one of its own files."""


@contextmanager
def own_files(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise StorageError(str(error)) from None
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror or error}.") from None


def run_mark(experiment: Experiment, data_digest: str) -> int:
    """Tells most runs apart, yet is the same for those that share their training."""
    train = experiment.train
    return checksum_of([experiment.seed, train.lr, train.epochs, train.batch_size, data_digest])


@dataclass(frozen=True)
class PrivateState:
    folder: Path
    owner: str
    run: int = 0  # from `run_mark`

    def load(self, version: int) -> Arrays:
        """Version 0 is the empty state. A lost file is an error, never a fresh start."""
        if not version:
            return {}
        with own_files(self.folder):
            path = self._path(version)
            arrays, details = _FORMAT.read(path)
        if details and details != self._identity(version):  # format 1 names no owner
            other = "" if details.get("run") == self.run else " in another run"
            raise StorageError(
                f"{path} holds the state of {details['client']} after round {details['round']}"
                f"{other}, not that of {self.owner} after round {version}."
            )
        return arrays

    def save(self, version: int, arrays: Arrays, accepted: int, released_round: int = 0) -> None:
        """Write a version, and delete those to which the server cannot go back."""
        with own_files(self.folder):
            _FORMAT.write(self._path(version), arrays, self._identity(version))
        for file in self.folder.glob("state-*.safetensors"):
            number = file.stem.removeprefix("state-")
            if not number.isdigit():
                continue
            # An extension's first round has left only the version that the release was made with.
            is_released = int(number) <= released_round < accepted
            # Later versions stay: this may be a process that hung while another went on.
            if version > int(number) != accepted and not is_released:
                file.unlink(missing_ok=True)

    def hold_to(self, data_digest: str, arrangement: str) -> None:
        """A bare SuperNode reads its data anew for every message, and would miss a change."""
        file = self.folder / "data.safetensors"
        now = {"digest": data_digest, "arrangement": arrangement}
        with own_files(self.folder):
            stored = _DATA_FORMAT.read(file)[1] if file.exists() else {}
            if stored.keys() < now.keys() and stored.items() <= now.items():
                _DATA_FORMAT.write(file, {}, stored := now)
        if stored != now:
            raise ExperimentError("Its data has changed since this run began.")

    def _identity(self, version: int) -> dict[str, object]:
        return {"client": self.owner, "round": version, "run": self.run}

    def _path(self, version: int) -> Path:
        return self.folder / f"state-{version}.safetensors"
