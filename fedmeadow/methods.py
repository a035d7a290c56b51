"""What a method in another package is written with. See docs/extending.md."""

from fedmeadow.common.arrays import Arrays, Shapes
from fedmeadow.common.config.settings import Table
from fedmeadow.common.training.loop import Batch, Plan, Trained
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Clients, Local, Proceed, Release, Round, Update

__all__ = [
    "Arrays",
    "Batch",
    "Clients",
    "Local",
    "Part",
    "Plan",
    "Proceed",
    "Release",
    "Round",
    "Shapes",
    "Slot",
    "Table",
    "Trained",
    "Update",
]
