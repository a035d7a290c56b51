"""The environment in which Flower and Ray call no outside host."""

import logging
import os
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedmeadow.common.data.cached.image_source import CACHE_VARIABLE, cache_folder
from fedmeadow.launch.allocator import KEEP_MEMORY, RETURN_MEMORY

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


def offline_environment(home: Path) -> dict[str, str]:
    """This process's environment for a child, with `home` as its private home folder."""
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
    """`elsewhere` is whether its Ray runs on other machines."""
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
    """The server logs to MLflow, which looks for the user's logins in the home folder."""
    for name in _LOGINS:
        original = Path.home() / name
        if os.path.exists(original):  # noqa: PTH110  (`Path.exists` raises in a closed folder)
            (home / name).symlink_to(original)


def worker_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What the workers of a cluster cannot inherit."""
    wanted = {*_SWITCHES, *KEEP_MEMORY, CACHE_VARIABLE, "OMP_NUM_THREADS", "PYTHONPATH"}
    return {name: environment[name] for name in wanted - {_LOOPBACK_ONLY}}


@contextmanager
def quiet_flower() -> Iterator[None]:
    """A run reports for itself; Flower's log would say the same again."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
