"""Which device and precision to compute with, and how to make that repeatable."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from fedmeadow.common.config.settings import Precision
from fedmeadow.common.errors import InputError, explain

CPU = torch.device("cpu")


def pick_device(wanted: str) -> torch.device:
    if wanted == "cpu":
        return CPU
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if wanted == "auto":
        return next((_or_cpu(name) for name, found in present.items() if found), CPU)
    if not present[wanted]:
        raise InputError(f"train.device = '{wanted}', but PyTorch finds no such device here.")
    if trouble := _trouble_with(wanted):
        raise InputError(f"train.device = '{wanted}', but PyTorch cannot compute on it: {trouble}")
    return torch.device(wanted)


@cache  # a process tries once, warns once, and keeps to its choice
def _or_cpu(name: str) -> torch.device:
    if not (trouble := _trouble_with(name)):
        return torch.device(name)
    warnings.warn(f"Using the CPU, as PyTorch cannot compute on {name}: {trouble}", stacklevel=1)
    return CPU


def _trouble_with(name: str) -> str | None:
    """PyTorch also calls a card available for which it was built without kernels."""
    try:
        torch.ones(1, device=name).add(1).item()  # `item` waits, so that a failure shows here
    except Exception as error:
        return explain(error).partition("\n")[0]  # the rest is CUDA's advice on debugging
    return None


def pick_precision(wanted: Precision, device: torch.device) -> Precision:
    """`auto` is bf16 where the hardware computes in it; emulated, it is slower than fp32."""
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """The thread count changes the order of floating-point sums, so it is never left to chance."""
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
