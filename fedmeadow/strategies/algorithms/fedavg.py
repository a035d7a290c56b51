"""FedAvg (McMahan et al., 2017): what the two loops do when no part changes them."""

from fedmeadow.strategies.contract.part import Part


class FedAvg(Part):
    name = "fedavg"
