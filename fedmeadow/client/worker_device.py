"""The device on which a worker trains."""

import sys

import torch

from fedmeadow.common.device import DeviceError, pick_device, require_working
from fedmeadow.common.errors import RunError


def worker_device(wanted: str) -> torch.device:
    """A Ray worker that was given a share of a card trains on that card, or fails.

    If it fell back to the CPU, nobody would see its warning, and one run would mix two precisions.
    """
    if wanted not in ("auto", "cuda") or not _holds_share_of_gpu():
        return pick_device(wanted)
    try:
        require_working("cuda")
    except DeviceError as error:
        raise RunError(
            "A worker cannot compute on its GPU. If the card is full, or serves one process only, "
            f'lower --workers, or set train.device = "cpu". {error}'
        ) from None
    return torch.device("cuda")


def _holds_share_of_gpu() -> bool:
    ray = sys.modules.get("ray")  # a process that has not imported it is none of its workers
    return bool(ray and ray.is_initialized() and ray.get_gpu_ids())
