"""The secret by which a simulation under a budget splits and deals its user's data.

With a known seed, or in a split by class, one example decides which of the others are trained on.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from fedmeadow.common.cache_folder import cache_folder
from fedmeadow.common.config.data_table import BUILT_IN
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.privacy.ledger import account_in
from fedmeadow.common.privacy.noise import secret_seed
from fedmeadow.common.storage import Format

SPLIT_KEY_FILE = "split-key.safetensors"
NO_KEY = 0  # for public data, and for a run that an earlier release began
_FORMAT = Format("split key", 1)


def needs_split_key(experiment: Experiment) -> bool:
    """Return whether the run has a budget, and data other than the built-in sets."""
    is_public = set(experiment.data.sources) <= set(BUILT_IN)
    return bool(experiment.privacy.epsilon) and not is_public


def choose_split_key(experiment: Experiment, run_folder: Path, ledger_folder: Path) -> int:
    """Return the key with which a run began, or the one for a new run."""
    if not needs_split_key(experiment):
        return NO_KEY
    account = account_in(ledger_folder)
    if account is None:
        return _key_for(experiment.data.sources)
    return read_split_key(experiment, run_folder) if account.declared else NO_KEY


def store_split_key(experiment: Experiment, run_folder: Path, ledger_folder: Path) -> None:
    """Leave the run's key where its clients read it."""
    if needs_split_key(experiment):
        key = choose_split_key(experiment, run_folder, ledger_folder)
        _FORMAT.write(run_folder / SPLIT_KEY_FILE, {}, {"key": key}, private=True)


def read_split_key(experiment: Experiment, run_folder: Path) -> int:
    """Return the key that `store_split_key` left in the run's folder."""
    if not needs_split_key(experiment):
        return NO_KEY
    return int(_FORMAT.read(run_folder / SPLIT_KEY_FILE)[1]["key"])


def _key_for(sources: list[str]) -> int:
    """Return a key that is the same for the same sources, so runs share their test examples."""
    digest = hashlib.sha256(repr([_key_of_user(), sources]).encode())
    return int.from_bytes(digest.digest())


def _key_of_user() -> int:
    file = cache_folder() / SPLIT_KEY_FILE
    with suppress(InputError):  # like all of the cache, it is made anew if it is lost or damaged
        return int(_FORMAT.read(file)[1]["key"])
    key = secret_seed()
    with suppress(OSError):  # a cache may be read-only, and the run keeps its own key
        _FORMAT.write(file, {}, {"key": key}, private=True)
    return key
