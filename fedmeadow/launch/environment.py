"""The environment of child processes: no calls to outside hosts, and a tuned allocator."""

import logging
import os
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedmeadow.common.cache_folder import CACHE_VARIABLE, cache_folder

_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray then takes loopback as its address instead of looking up a route to a public resolver.
    _LOOPBACK_ONLY: "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# MLflow's own, Databricks', those that its HTTP client reads, and AWS's for signed requests.
_LOGINS = (".mlflow", ".databrickscfg", ".databricks", ".netrc", ".aws")
# A process reads the settings of glibc's allocator from its environment as it starts.
# glibc would hand each large tensor back to the kernel, and fault it in again at the next step.
KEEP_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # transparent huge pages, where the kernel allows
}
# The server's heap would fragment around old replies, so each large array gets its own mapping.
RETURN_MEMORY = KEEP_MEMORY | {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(8 << 20),
    "MALLOC_ARENA_MAX": "1",
}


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


def simulation_environment(home: Path, threads: int, elsewhere: bool) -> dict[str, str]:
    """Return the environment of the process that hosts a simulation.

    `elsewhere` is whether its Ray runs on other machines.
    """
    environment = RETURN_MEMORY | offline_environment(home)
    _link_logins(home)
    # By default Ray keeps a message in shared memory for a second after its last use.
    environment.setdefault("RAY_free_objects_period_milliseconds", "0")
    environment["OMP_NUM_THREADS"] = str(threads)
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    if elsewhere:
        del environment[_LOOPBACK_ONLY]  # other machines must be able to reach this one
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
    """Give the workers their allocator settings, once this process has read its own."""
    for name, value in RETURN_MEMORY.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    for name, value in KEEP_MEMORY.items():
        os.environ.setdefault(name, value)
