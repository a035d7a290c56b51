"""What a method in another package is written with. See docs/guides/extending.md."""

from fedmeadow.common.arrays import Arrays, Layout, Role, Shapes
from fedmeadow.common.config.table import Table
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.common.training.plan import Batch, GradientTerm, Plan, Term, Trained
from fedmeadow.strategies.aggregation.coordinate_wise import CoordinateWise
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import (
    Clients,
    Cohort,
    Local,
    Proceed,
    Reducer,
    Reduction,
    Release,
    Round,
    Update,
)

__all__ = [
    "ANY_TASK",
    "Arrays",
    "Batch",
    "Clients",
    "Cohort",
    "Contribution",
    "CoordinateWise",
    "Declaration",
    "GradientTerm",
    "Layout",
    "Local",
    "Part",
    "Plan",
    "Proceed",
    "Reducer",
    "Reduction",
    "Release",
    "Role",
    "Round",
    "Shapes",
    "Slot",
    "Table",
    "Term",
    "Trained",
    "Update",
]
