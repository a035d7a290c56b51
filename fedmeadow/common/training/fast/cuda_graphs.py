"""A training step recorded as CUDA graphs. Small models spend most of a step launching kernels."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedmeadow.common.arrays import nest
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.notices import UNSENT
from fedmeadow.common.training.fast import plan_data
from fedmeadow.common.training.optimisers import Sgd
from fedmeadow.common.training.plan import Plan
from fedmeadow.common.training.step import EagerStep

_EAGER = "Training runs without CUDA graphs, since {}."
_MOST_GRAPHS = 64
Replay = Callable[[], Tensor]


class Recording:
    """A recorded step on tensors of its own, into which each client's tensors are copied.

    It keeps a graph for each batch size. The first batch of a size runs eagerly, to warm up.
    """

    def __init__(self, model: Classifier, plan: Plan, device: torch.device) -> None:
        self.key = self.key_of(model, plan)
        self.replays = 0
        tensors = plan_data.client_tensors(plan)
        self._tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        self._plan = plan_data.with_tensors(plan, self._tensors)
        self._plan.parameters = {
            name: nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
            for name, parameter in plan.parameters.items()
        }
        named = plan_data.named_parameters(model, self._plan)
        groups = [[named[name] for name in names] for names in plan_data.group_names(model, plan)]
        self._step = EagerStep(model, self._plan, groups, device)
        optimiser = self._step.optimiser
        assert isinstance(optimiser, Sgd)
        self._momenta = [momentum for momentum in optimiser.momenta if momentum is not None]
        optimiser.lr = self._lr = torch.zeros((), device=device)
        self._graphs: dict[torch.Size, tuple[Replay, Tensor, Tensor]] = {}
        self._pool: Any = None
        self._room = _MOST_GRAPHS

    @staticmethod
    def key_of(model: Classifier, plan: Plan) -> object:
        """Return a value that is equal whenever one recording can serve the model and plan."""
        places = [tensor.data_ptr() for tensor in model.state_dict().values()]
        return plan_data.signature(model, plan), places

    def __deepcopy__(self, _memo: object) -> None:
        return None  # a copy of a model has its weights elsewhere

    @contextmanager
    def serving(self, plan: Plan) -> Iterator[None]:
        """Act as a fresh step for `plan`, which must have this recording's key."""
        with torch.no_grad():
            self._lr.fill_(plan.settings.lr)
            given = {**plan_data.client_tensors(plan), **nest("parameters/", plan.parameters)}
            recorded = self._tensors | nest("parameters/", self._plan.parameters)
            if recorded:
                torch._foreach_copy_(list(recorded.values()), [given[name] for name in recorded])
            if self._momenta:
                torch._foreach_zero_(self._momenta)
        yield
        with torch.no_grad():
            for name, trained in self._plan.parameters.items():
                plan.parameters[name].copy_(trained)
        recorded_terms = plan_data.gradient_terms(self._plan)
        for term, recorded_term in zip(plan_data.gradient_terms(plan), recorded_terms, strict=True):
            term.reached |= recorded_term.reached

    def __call__(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Make one step, and return its task loss, which is valid until the next call."""
        known = self._graphs.get(inputs.shape)
        if known:
            replay, recorded_inputs, recorded_labels = known
            recorded_inputs.copy_(inputs)
            recorded_labels.copy_(labels)
            self.replays += 1
            return replay()
        if len(self._graphs) >= self._room:
            return self._step(inputs, labels)
        with _watching_for_waits(inputs.device) as waits:
            loss = self._step(inputs, labels)
        batch = (inputs.clone(), labels.clone())
        auto = self._plan.settings.cuda_graphs == "auto"
        try:
            if waits and auto:  # a capture that fails is hard to recover from, so none is begun
                raise RuntimeError("the step reads a value back from the GPU")
            self._graphs[inputs.shape] = self.record(lambda: self._step(*batch)), *batch
        except RuntimeError as error:
            if not auto:
                raise
            self._room = 0
            self._step.optimiser.forget_gradients()  # which were allocated, and never computed
            UNSENT.note(_EAGER.format(f"recording failed: {str(error).splitlines()[0]}"))
        return loss

    def record(self, step: Replay) -> Replay:
        """Capture `step` without computing it, and return a function that replays it."""
        graph = torch.cuda.CUDAGraph()
        # The graphs never run at once, so they share their memory.
        capture = torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local")
        with torch.cuda.stream(torch.cuda.current_stream()), capture:  # a failure leaves its own
            loss = step()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return loss

        return replay


@contextmanager
def _watching_for_waits(device: torch.device) -> Iterator[list[object]]:
    """Yield a list that is filled at the end with each wait of the host for the GPU."""
    waits: list[object] = []
    if device.type != "cuda":
        yield waits
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waits += [warning for warning in seen if "called a synchronizing" in str(warning.message)]


def can_record_on(device: torch.device) -> bool:
    """Return whether the device has graphs."""
    return device.type == "cuda"


def recording_for(model: Classifier, plan: Plan, device: torch.device) -> Recording | None:
    """Return a recording that fits the model and the plan, or None for the eager step."""
    if not (plan.settings.cuda_graphs and can_record_on(device) and hasattr(model, "spec")):
        return None
    cause = plan_data.obstacle(model, plan)
    if cause:
        UNSENT.note(_EAGER.format(cause))
        return None
    known = model.recording
    if not (isinstance(known, Recording) and known.key == Recording.key_of(model, plan)):
        known = model.recording = Recording(model, plan, device)
    return known
