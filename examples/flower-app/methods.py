"""The Strategy for each value of `method` in the run config. Your own app needs only one."""

from flwr.app import Context
from flwr.serverapp.strategy import FedAvg, Strategy
from task import Net

from fedmeadow.strategies import CCVR, LDA, FedLoGe, FedPW

STRATEGIES = {
    "fedavg": lambda: FedAvg(),
    "ccvr": lambda: CCVR(FedAvg(), model=Net),
    "lda": lambda: LDA(FedAvg(), model=Net),
    "fedloge": lambda: FedLoGe(FedAvg(), model=Net),
    "fedpw": lambda: FedPW(FedAvg()),
}


def choose_strategy(context: Context) -> Strategy:
    """Return the Strategy that the run config names."""
    method = context.run_config["method"]
    if method not in STRATEGIES:
        raise ValueError(f"method = {method!r} is not known. Choose from: {', '.join(STRATEGIES)}.")
    return STRATEGIES[method]()
