"""What a method in another package is written with. See docs/extending.md."""

from fedmeadow.common.arrays import Arrays, Shapes
from fedmeadow.common.config import Table
from fedmeadow.common.training import Batch, Plan, Trained
from fedmeadow.strategies.part import Part, Slot
from fedmeadow.strategies.views import Clients, Local, Proceed, Release, Round, Update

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
