"""A training step recorded as CUDA graphs. Small models spend most of a step launching kernels."""

import math
from collections.abc import Callable, Generator
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from fedmeadow.common.arrays import nest
from fedmeadow.common.errors import explain
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.notices import UNSENT
from fedmeadow.common.training.batches import Window, windows
from fedmeadow.common.training.fast import plan_data
from fedmeadow.common.training.fast.lane import Lane
from fedmeadow.common.training.fast.replay_check import (
    Snapshot,
    agrees,
    fixed_by_graph,
    python_state,
)
from fedmeadow.common.training.plan import Plan, Trained
from fedmeadow.common.training.step import EagerStep, set_modes, training_only

_EAGER = "Training runs without CUDA graphs, since {}."
_MOST_GRAPHS = 64
_MOST_RECORDINGS = 3  # of one model, since a method may train it in several ways
_STEPS_A_TURN = 16  # few enough that CUDA's queue holds them, and the host reaches every lane


class Recording:
    """A recorded step on tensors of its own, into which each client's tensors are copied.

    It keeps a graph for each batch size. The first batch of a size runs eagerly, to warm up. Before
    the first graph of all, one eager step is watched, and the next is compared with a replay.

    Attributes:
        key: It is equal for all plans that this recording can serve.
        room: How many such recordings may run at once. It is 0 until the check has passed.
        has_failed: Whether it has found that the step cannot be replayed.
    """

    def __init__(self, model: Classifier, plan: Plan, key: object, lane: Lane) -> None:
        self.key = key
        self.lane = lane
        self.room = 0
        self.has_failed = False
        self.replays = 0
        self._room_if_it_passes = 0  # until a step has been watched
        tensors = plan_data.client_tensors(plan)
        self._tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        self._plan = plan_data.with_tensors(plan, self._tensors)
        self._plan.parameters = {
            name: nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
            for name, parameter in plan.parameters.items()
        }
        named = plan_data.named_parameters(model, self._plan)
        names = plan_data.group_names(model, plan)
        self._groups = [[named[name] for name in group] for group in names]
        self._model = model
        device = self._groups[0][0].device
        self._step = EagerStep(model, self._plan, self._groups, device)
        self._step.optimiser.lr = self._lr = torch.zeros((), device=device)
        self._loss_total = torch.zeros((), device=device)
        self._stage: _Stage | None = None
        self._graphs: dict[int, Callable[[], None]] = {}  # by batch size
        self._warm_sizes: set[int] = set()

    def train(self, examples: Examples, plan: Plan) -> Generator[None, None, Trained]:
        """Train by a plan that has this recording's key. It pauses every few steps, for others."""
        self._take_over(plan)
        steps = 0
        with training_only(self._model, self._groups):
            for window in windows(self._model, examples, plan):
                stage = self._staged(window)
                for size in window.sizes:
                    self._advance(stage, size)
                    steps += 1
                    if steps % _STEPS_A_TURN == 0:
                        yield
        self._hand_back(plan)
        if self.has_failed:  # from now on its key is all that is asked of it
            del self._step, self._plan, self._tensors
            self._stage = None
            self.lane.give_back_memory()
        return Trained.of(self._loss_total, steps, plan.settings)

    @torch.no_grad()
    def _take_over(self, plan: Plan) -> None:
        self.lane.generator.manual_seed(plan.seed)
        self._step.optimiser.forget_gradients()  # which a method, or a failed client, may have left
        self._lr.fill_(plan.settings.lr)
        given = {**plan_data.client_tensors(plan), **nest("parameters/", plan.parameters)}
        recorded = self._tensors | nest("parameters/", self._plan.parameters)
        if recorded:
            torch._foreach_copy_(list(recorded.values()), [given[name] for name in recorded])
        torch._foreach_zero_([self._loss_total, *self._step.optimiser.state])

    @torch.no_grad()
    def _hand_back(self, plan: Plan) -> None:
        for name, trained in self._plan.parameters.items():
            plan.parameters[name].copy_(trained)
        recorded_terms = plan_data.gradient_terms(self._plan)
        for term, recorded_term in zip(plan_data.gradient_terms(plan), recorded_terms, strict=True):
            term.reached |= recorded_term.reached

    def _staged(self, window: Window) -> "_Stage":
        if self._stage is None or not self._stage.fits(window):
            self._stage = _Stage(window)
            self._graphs.clear()
            self._warm_sizes.clear()
        self._stage.fill(window)
        return self._stage

    def _advance(self, stage: "_Stage", size: int) -> None:
        """Make one step, by a replay if that is possible."""
        step = partial(self._eager_step, stage, size)
        may_record = not self.has_failed and len(self._graphs) < _MOST_GRAPHS
        if may_record and size in self._warm_sizes and size not in self._graphs:
            if not self._room_if_it_passes:
                self._step_and_watch(stage, size)
                return
            if not self.room:
                self._step_and_check(stage, size)
                return
            self._record(step, size)
        self._warm_sizes.add(size)
        self.replays += size in self._graphs
        self._graphs.get(size, step)()

    def _eager_step(self, stage: "_Stage", size: int) -> None:
        self._loss_total += self._step(*stage.next_batch(size))

    def _step_and_check(self, stage: "_Stage", size: int) -> None:
        """Make an eager step, and see whether a replay from the same start ends where that did."""
        step = partial(self._eager_step, stage, size)
        changing: list[list[Tensor]] = [
            list(chain(*self._groups)),
            [buffer for buffer in self._model.buffers() if buffer.layout == torch.strided],
            self._step.optimiser.state,
            [self._loss_total],
            [stage.cursor],
        ]
        start = Snapshot(changing, self.lane)
        step()
        lengths = start.distances()
        if not all(map(math.isfinite, lengths)):  # a diverged step shows nothing
            return
        end = Snapshot(changing, self.lane)
        start.restore()
        self._record(step, size)
        if size in self._graphs:
            self._graphs[size]()
            if agrees(lengths, end.distances()):
                self.room = self._room_if_it_passes
            else:
                self._give_up("a replay differed from the eager step")
        end.restore()

    def _step_and_watch(self, stage: "_Stage", size: int) -> None:
        """Make an eager step, and give up if no replay could repeat it.

        It copies nothing, so a step that all but fills the card still fits.
        """
        python_before = python_state(self._model)
        held = [*self._model.state_dict().values(), *self._tensors.values()]
        held_bytes = sum(tensor.nbytes for tensor in chain(held, self._step.optimiser.state))
        with self.lane.watching_for_waits() as waits:
            room = self.lane.room_for(partial(self._eager_step, stage, size), held_bytes)
        self._room_if_it_passes = max(room, 1)
        # A capture that fails is hard to recover from, so none is begun that is sure to.
        if waits:
            self._give_up("the step reads a value back from the GPU")
        elif python_state(self._model) != python_before:
            self._give_up("the step draws random numbers on the CPU, or sets an attribute")
        elif not room and self._plan.settings.cuda_graphs == "auto":
            self._give_up("a step needs too much of the GPU's memory to hold it twice")

    def _record(self, step: Callable[[], None], size: int) -> None:
        try:
            self._graphs[size] = self.lane.record(step)
        except Exception as error:  # a fault of the model's own recurs in the eager step
            self._step.optimiser.forget_gradients()  # which were allocated, and never computed
            self._give_up(f"recording failed: {explain(error).splitlines()[0]}")

    def _give_up(self, cause: str) -> None:
        self.has_failed = True
        self._graphs.clear()
        self.lane.drop_graphs()
        UNSENT.note(_EAGER.format(cause))


class _Stage:
    """A window of batches at a fixed address, from which a graph takes its next batch itself."""

    def __init__(self, window: Window) -> None:
        self._inputs = window.inputs.new_empty((window.most_rows, *window.inputs.shape[1:]))
        self._labels = window.labels.new_empty((window.most_rows, *window.labels.shape[1:]))
        self._positions = torch.arange(window.most_rows, device=window.labels.device)
        self.cursor = self._positions.new_zeros(())

    def fits(self, window: Window) -> bool:
        """Return whether it can hold this window."""
        return all(
            held.dtype == given.dtype and held[: len(given)].shape == given.shape
            for held, given in ((self._inputs, window.inputs), (self._labels, window.labels))
        )

    def fill(self, window: Window) -> None:
        """Take in a window, and go to its first batch."""
        self._inputs[: len(window.inputs)].copy_(window.inputs)
        self._labels[: len(window.labels)].copy_(window.labels)
        self.cursor.zero_()

    def next_batch(self, size: int) -> tuple[Tensor, Tensor]:
        """Return the next inputs and labels, and move past them."""
        rows = self._positions[:size] + self.cursor
        self.cursor += size
        return self._inputs.index_select(0, rows), self._labels.index_select(0, rows)


class _Recordings(list[Recording]):
    """A model's recordings, the newest last."""

    def __deepcopy__(self, _memo: object) -> None:
        return None  # a copy of a model has its weights elsewhere


def recording_for(
    model: Classifier, examples: Examples, plan: Plan, lane: int = 0
) -> Recording | None:
    """Return a recording that fits the model and the plan, or None for the eager step.

    A new one takes the lane of that number.
    """
    device = examples.device
    is_kept = hasattr(model, "spec")  # a head alone is made for one call
    if not (plan.settings.cuda_graphs and Lane.exists_on(device) and is_kept):
        return None
    cause = plan_data.obstacle(model, plan)
    if cause:
        UNSENT.note(_EAGER.format(cause))
        return None
    set_modes(model, examples, plan.settings)
    if not isinstance(model.recordings, _Recordings):
        model.recordings = _Recordings()
    key = plan_data.signature(model, plan), fixed_by_graph(model)
    recording = next((known for known in model.recordings if known.key == key), None)
    if recording is None:
        recording = Recording(model, plan, key, Lane(device, lane))
        model.recordings.append(recording)
        del model.recordings[:-_MOST_RECORDINGS]
    return None if recording.has_failed else recording
