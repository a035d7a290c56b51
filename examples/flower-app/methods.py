"""The Strategy for each value of `method` in the run config. Your own app needs only one."""

from flwr.app import Context
from flwr.serverapp.strategy import FedAvg, Strategy
from mixed import MODELS, load_proxy
from task import Net

from fedmeadow.strategies import CCVR, LDA, FedFD, FedLoGe, FedPW

STRATEGIES = {
    "fedavg": lambda: FedAvg(),
    "ccvr": lambda: CCVR(FedAvg(), model=Net),
    "lda": lambda: LDA(FedAvg(), model=Net),
    "fedloge": lambda: FedLoGe(FedAvg(), model=Net),
    "fedpw": lambda: FedPW(FedAvg()),
    "fedfd": lambda: FedFD(FedAvg(), model=MODELS, proxy=load_proxy()),
    # The same three models, without distillation.
    "heterofl": lambda: FedFD(FedAvg(), model=MODELS, proxy=load_proxy(), distill={"epochs": 0}),
}


def choose_strategy(context: Context) -> Strategy:
    """Return the Strategy that the run config names."""
    method = context.run_config["method"]
    if method not in STRATEGIES:
        raise ValueError(f"method = {method!r} is not known. Choose from: {', '.join(STRATEGIES)}.")
    return STRATEGIES[method]()
