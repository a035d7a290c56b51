"""Which device and precision to compute with, and how to make that repeatable."""

import os
import random
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from fedmeadow.common.config.settings import Precision
from fedmeadow.common.errors import ExperimentError, explain

CPU = torch.device("cpu")
_MOST_PINNED = 1 << 20  # bytes, since PyTorch never gives page-locked memory back


class DeviceError(RuntimeError):
    """PyTorch cannot compute on a device. The message is the cause, in one line."""


def pick_device(wanted: str, in_child: bool = False) -> torch.device:
    """Return the device that `train.device` means here, once it has been tried.

    `auto` never means MPS, which is untested, and on which PyTorch has computed wrong gradients.
    A process that tries a card holds a place on it until it exits. One that leaves the training to
    workers therefore has it tried `in_child`. Otherwise a card that is named by its number becomes
    the calling thread's current one.
    """
    if wanted == "cpu":
        return CPU
    if wanted == "auto":
        return _or_cpu("cuda", in_child) if torch.cuda.is_available() else CPU
    backend = torch.backends.mps if wanted == "mps" else torch.cuda
    if not backend.is_available():
        raise ExperimentError(f"train.device = '{wanted}', but PyTorch finds no such device here.")
    number = wanted.partition(":")[2]
    if number and int(number) >= torch.cuda.device_count():
        raise ExperimentError(
            f"train.device = '{wanted}', but the last card here is "
            f"'cuda:{torch.cuda.device_count() - 1}'. They are counted from 0."
        )
    try:
        require_working(wanted, in_child)
    except DeviceError as error:
        raise ExperimentError(
            f"train.device = '{wanted}', but PyTorch cannot compute on it.", str(error)
        ) from None
    device = torch.device(wanted)
    if not in_child:
        make_current(device)
    return device


def make_current(device: torch.device) -> None:
    """Make a numbered card the one on which this thread seeds, waits and records."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


@cache  # a process tries once, warns once, and keeps to its choice
def _or_cpu(name: str, in_child: bool) -> torch.device:
    try:
        require_working(name, in_child)
    except DeviceError as error:
        warnings.warn(f"Using the CPU, as PyTorch cannot compute on {name}: {error}", stacklevel=1)
        return CPU
    return torch.device(name)


def pick_precision(wanted: Precision, device: torch.device) -> Precision:
    """Return the precision that `train.precision` means on this device.

    `auto` is bf16 only where the hardware computes in it, since emulation is slower than fp32.
    """
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor on the device, without waiting for the work that a GPU has queued."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    if tensor.nbytes <= _MOST_PINNED:  # CUDA may wait before it copies from ordinary memory
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Compute with `count` threads. Their number decides the order of floating-point sums."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators, which initialisers and dropout use, and restore them after."""
    on_cuda = device.type == "cuda"
    with torch.random.fork_rng([device] if on_cuda else []):
        torch.default_generator.manual_seed(seed)
        if on_cuda:
            torch.cuda.manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


@contextmanager
def same_draws(device: torch.device = CPU, seed: int = 0) -> Iterator[None]:
    """Give a user's code the same numbers from Python, NumPy and PyTorch each time."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with seeded(seed, device):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def require_working(name: str, in_child: bool = False) -> None:
    """Compute on the device, or raise DeviceError.

    PyTorch also calls a GPU available that is full, or for which it has no kernels. With
    `in_child`, the trial runs in a process that exits at once.
    """
    # A process that holds memory on the card has its place there already.
    if in_child and name.startswith("cuda") and not torch.cuda.memory_reserved(name):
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
