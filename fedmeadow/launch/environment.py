"""The environment of child processes: no calls to outside hosts, and a tuned allocator."""

import ctypes
import logging
import os
import platform
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedmeadow.common.cache_folder import CACHE_VARIABLE, FEATURES_VARIABLE, cache_folder

CARDS_VARIABLE = "CUDA_VISIBLE_DEVICES"
_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray then takes loopback as its address instead of looking up a route to a public resolver.
    # On a cluster that is running already, it takes the address of the node that it is on.
    _LOOPBACK_ONLY: "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# MLflow's own, Databricks', those that its HTTP client reads, and AWS's for signed requests.
_LOGINS = (".mlflow", ".databrickscfg", ".databricks", ".netrc", ".aws")
# A process reads the settings of glibc's allocator from its environment as it starts.
# glibc would hand each large tensor back to the kernel, and fault it in again at the next step.
_LARGEST_ON_HEAP = 32 << 20
_MOST_KEPT = 256 << 20
KEEP_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(_LARGEST_ON_HEAP),
    "MALLOC_TRIM_THRESHOLD_": str(_MOST_KEPT),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # transparent huge pages, where the kernel allows
}
_M_TRIM_THRESHOLD = -1  # as in malloc.h
_M_MMAP_THRESHOLD = -3
# With a heap for each of its threads, the server would keep that memory many times over.
_ONE_HEAP = "MALLOC_ARENA_MAX"


def keep_memory() -> None:
    """Give the allocator of this running process the thresholds of `KEEP_MEMORY`."""
    if platform.libc_ver()[0] == "glibc" and not KEEP_MEMORY.keys() & os.environ.keys():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)


def visible_cards(count: int) -> list[str]:
    """Return the first of the cards that this process sees, as CUDA's variable names them."""
    visible = os.environ.get(CARDS_VARIABLE)
    return visible.split(",")[:count] if visible else [str(number) for number in range(count)]


def offline_environment(home: Path) -> dict[str, str]:
    """Return this process's environment for a child, with `home` as its private home folder."""
    # Ray asks cloud metadata services where it runs unless it finds this file. It has no switch.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home = {
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    private = {
        CACHE_VARIABLE: str(cache_folder()),
        "HOME": str(home),
        "FLWR_HOME": str(home / "flwr"),
    }
    return real_home | dict(os.environ) | _SWITCHES | private


def simulation_environment(home: Path, threads: int) -> dict[str, str]:
    """Return the environment of the process that hosts a simulation."""
    environment = KEEP_MEMORY | offline_environment(home) | {_ONE_HEAP: "1"}
    _link_logins(home)
    # By default Ray keeps a message in shared memory for a second after its last use.
    environment.setdefault("RAY_free_objects_period_milliseconds", "0")
    environment["OMP_NUM_THREADS"] = str(threads)
    environment[FEATURES_VARIABLE] = str(home / "features")
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    return environment


def _link_logins(home: Path) -> None:
    """Link the user's logins into the private home folder, where MLflow looks for them."""
    for name in _LOGINS:
        original = Path.home() / name
        if os.path.exists(original):  # noqa: PTH110  (`Path.exists` raises in a closed folder)
            (home / name).symlink_to(original)


def worker_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that the workers of a cluster need and cannot inherit."""
    wanted = {*_SWITCHES, *KEEP_MEMORY, CACHE_VARIABLE, "OMP_NUM_THREADS", "PYTHONPATH"}
    return {name: environment[name] for name in wanted - {_LOOPBACK_ONLY}}


@contextmanager
def quiet_flower() -> Iterator[None]:
    """Silence Flower's log, which would repeat what a run reports for itself."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def prepare_for_workers() -> None:
    """Leave the workers a heap for each thread, once this process has read its own setting."""
    del os.environ[_ONE_HEAP]
