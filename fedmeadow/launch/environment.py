"""The environment in which Flower and Ray call no outside host."""

import logging
import os
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedmeadow.common.data.cache import CACHE_VARIABLE, cache_folder

_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray then takes loopback as its address instead of looking up a route to a public resolver.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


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
