"""What a client keeps between messages: its private arrays, and the frozen ones it was sent."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from flwr.app import RecordDict

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import ExperimentError, InputError, RunError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.frozen import digest_in
from fedmeadow.common.storage import Format, checksum_of

_FORMAT = Format("client state", 2)
_DATA_FORMAT = Format("data record", 2)
_FROZEN_FORMAT = Format("frozen arrays", 1)
_frozen: dict[tuple[Path | None, str], Arrays] = {}  # by a site's folder and their digest


class StorageError(RunError):
    """A client could not read or write one of its own files."""


@contextmanager
def own_files(folder: Path) -> Iterator[None]:
    """Turn a failure to read or write a client's files in this folder into a StorageError."""
    try:
        yield
    except InputError as error:
        raise StorageError(str(error)) from None
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror or error}.") from None


def run_mark(experiment: Experiment, data_digest: str) -> int:
    """Return a number that tells most runs apart, but not those that share their training."""
    train = experiment.train
    return checksum_of([experiment.seed, train.lr, train.epochs, train.batch_size, data_digest])


@dataclass(frozen=True)
class PrivateState:
    """One client's private arrays, with a file for each round that wrote them.

    The server names the last round that it accepted, so a reply that was lost, late or refused
    leaves no trace, and a resumed run finds the right version.
    """

    folder: Path
    owner: str
    run: int = 0  # from `run_mark`

    def load(self, version: int) -> Arrays:
        """Return a version, of which 0 is empty. A lost file is an error, never a fresh start."""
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
        """Refuse other data than the run began with.

        A bare SuperNode reads its data anew for every message, and would miss a change.
        """
        file = self.folder / "data.safetensors"
        now = {"digest": data_digest, "arrangement": arrangement}
        with own_files(self.folder):
            stored = _DATA_FORMAT.read(file)[1] if file.exists() else {}
            if stored.keys() < now.keys() and stored.items() <= now.items():
                _DATA_FORMAT.write(file, {}, now)
                return
        if stored != now:
            raise ExperimentError("Its data has changed since this run began.")

    def _identity(self, version: int) -> dict[str, object]:
        return {"client": self.owner, "round": version, "run": self.run}

    def _path(self, version: int) -> Path:
        return self.folder / f"state-{version}.safetensors"


def frozen_for(request: RecordDict, folder: Path | None) -> Arrays | None:
    """Return the frozen arrays that a request names, or None if the server must send them.

    A real site also keeps them in its `folder`. That file is a cache: if it is lost, damaged or
    cannot be written, the arrays travel again.
    """
    digest = digest_in(request)
    if not digest:
        return {}
    if (folder, digest) in _frozen:
        return _frozen[folder, digest]
    file = folder and folder / "frozen.safetensors"
    arrays = None
    with suppress(InputError, OSError):
        if wire.FROZEN in request:
            arrays = wire.from_record(request.array_records[wire.FROZEN])
            if file:
                _FROZEN_FORMAT.write(file, arrays, {"digest": digest})
        elif file:
            stored, details = _FROZEN_FORMAT.read(file)
            arrays = stored if details == {"digest": digest} else None
    if arrays is not None:
        forget_frozen()
        _frozen[folder, digest] = arrays
    return arrays


def forget_frozen() -> None:
    """Free the arrays that this process holds."""
    _frozen.clear()
