"""FedAvg in pfl, Apple's simulator. With several processes, each is one of its workers."""

import sys
import time
from functools import partial
from typing import Any

import peer
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.callback.central_evaluation import CentralEvaluationCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops import pytorch_ops
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn


class Net(nn.Module):
    """A model with the two methods that pfl asks for."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.inner(images), labels)

    def metrics(self, images: Tensor, labels: Tensor, central: bool = False) -> dict[str, Any]:
        if not central:
            return {"examples": Weighted(len(labels), 1)}
        with torch.no_grad():
            right = (self.inner.eval()(images).argmax(1) == labels).sum().item()
        self.inner.train()
        return {"accuracy": Weighted(right, len(labels))}


def simulate(folder: str, precision: str, step: str) -> None:
    """Run the folder's workload. A `tuned` step is the bare loop's, so only simulators differ."""
    tuned = step == "tuned"
    layout = torch.channels_last if tuned else torch.contiguous_format
    settings = peer.workload(folder)
    net = Net(peer.start(folder, pool_first=tuned))
    net.to(memory_format=layout)
    ends: list[float] = []

    class Clock(TrainingProcessCallback):  # type: ignore[misc]
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Any]:
            ends.append(time.perf_counter())
            return False, Metrics()

    users = {
        user: (images.contiguous(memory_format=layout), labels)
        for user, (images, labels) in enumerate(peer.partitions(folder))
    }
    data = FederatedDataset.from_slices(users, get_user_sampler("minimize_reuse", list(users)))
    central = torch.optim.SGD(net.parameters(), lr=1.0)
    mixed = torch.bfloat16 if precision == "bf16" else None
    model = PyTorchModel(
        net, partial(torch.optim.SGD, fused=tuned or None), central, amp_dtype=mixed
    )
    callbacks = [Clock()]
    every = settings["every"]
    if every:
        tests = Dataset(peer.tests(folder), eval_kwargs={"central": True})
        callbacks.insert(0, CentralEvaluationCallback(tests, NNEvalHyperParams(1000), every))
    FederatedAveraging().run(
        NNAlgorithmParams(settings["rounds"], 10**9, settings["cohort"], None),
        SimulatedBackend(data, None),
        model,
        NNTrainHyperParams(settings["batch"], 1, settings["lr"]),
        NNEvalHyperParams(None),
        callbacks=callbacks,
        send_metrics_to_platform=False,
    )
    if pytorch_ops.distributed.global_rank == 0:
        peer.hand_in(folder, ends, [tensor.cpu().numpy() for tensor in net.state_dict().values()])


if __name__ == "__main__":
    simulate(*sys.argv[1:])
