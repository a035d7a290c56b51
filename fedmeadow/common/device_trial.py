"""Tries a GPU. PyTorch also calls one available that is full, or for which it has no kernels."""

import os
import subprocess
import sys
from functools import cache

import torch

from fedmeadow.common.errors import explain


class DeviceError(RuntimeError):
    """PyTorch cannot compute on a device. The message is the cause, in one line."""


def require_working(name: str, in_child: bool = False) -> None:
    """Compute on the device, in this process or in one that exits at once, or raise DeviceError."""
    # A process that holds memory on the card has its place there already.
    if in_child and name == "cuda" and not torch.cuda.memory_reserved():
        _try_in_child(name)
        return
    try:
        torch.ones(1, device=name).add(1).item()  # `item` waits, so that a failure shows here
    except Exception as error:
        cause = explain(error).partition("\n")[0]  # the rest is CUDA's advice on debugging
        raise DeviceError(cause) from None


@cache  # a success is kept, since by the next job this process's own workers may fill the card
def _try_in_child(name: str) -> None:
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, name],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        capture_output=True,
        text=True,
    )
    if child.returncode:
        lines = child.stderr.strip().splitlines()
        raise DeviceError(lines[-1] if lines else f"a trial ended with status {child.returncode}")


if __name__ == "__main__":
    try:
        require_working(sys.argv[1])
    except DeviceError as failure:
        sys.exit(str(failure))
