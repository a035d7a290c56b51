"""The method `fedavg`."""

from fedmeadow.strategies.contract.declaration import ANY_TASK, EITHER_UNIT, Declaration
from fedmeadow.strategies.contract.part import Part


class FedAvg(Part):
    """FedAvg (McMahan et al., 2017): what the two loops do when no part changes them."""

    name = "fedavg"
    declares = Declaration(tasks=ANY_TASK, private_under=EITHER_UNIT)
