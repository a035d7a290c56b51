"""All that recording asks of CUDA. A small model leaves most of a card idle, so it has lanes."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import torch

MOST_LANES = 16
_SHARE_OF_CARD = 8  # a recording holds a step's memory twice, and a card has several workers
_abandoned: list[torch.cuda.CUDAGraph] = []  # to which PyTorch may still hold a pointer


class Lane:
    """A stream with a generator and memory of its own, whose work runs beside that of other lanes.

    Its graphs share their memory, so they are replayed only here, one after the other.
    """

    def __init__(self, device: torch.device, number: int) -> None:
        self.generator = torch.Generator(device)
        self._device = device
        self._stream = _stream(device, number)
        self._last_graph: torch.cuda.CUDAGraph | None = None  # which keeps their shared memory

    @staticmethod
    def exists_on(device: torch.device) -> bool:
        """Return whether the device has streams and graphs."""
        return device.type == "cuda"

    @contextmanager
    def branched(self) -> Iterator[None]:
        """Let its work follow all work so far, and let all later work follow it."""
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            yield
        finally:
            usual.wait_stream(self._stream)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Send the operators to this lane, and let dropout draw from its generator."""
        usual = torch.cuda.default_generators[self._device.index]
        usual_state = usual.graphsafe_get_state()
        usual.graphsafe_set_state(self.generator)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.graphsafe_set_state(usual_state)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Capture `step` without computing it, and return a function that replays it."""
        graph = torch.cuda.CUDAGraph()
        pool = self._last_graph.pool() if self._last_graph else torch.cuda.graph_pool_handle()
        generator_state = self.generator.get_state()
        # `torch.cuda.graph` would also wait for every lane, and collect garbage for 0.1 s.
        with _no_garbage_collection(), _own_workspaces(), ExitStack() as if_it_fails:
            if_it_fails.callback(self._renew_generator, generator_state)
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                step()
            except BaseException:
                with suppress(RuntimeError):  # the step's own error names the cause
                    self._end_capture(graph, pool)
                raise
            self._end_capture(graph, pool)
            if_it_fails.pop_all()
        self._last_graph = graph
        return graph.replay

    def drop_graphs(self) -> None:
        """Let the graphs' memory go, once their replays are dropped too."""
        self._last_graph = None

    def give_back_memory(self) -> None:
        """Free what PyTorch has cached. Neither another stream nor another worker can use that."""
        torch.cuda.empty_cache()

    def _end_capture(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        try:
            graph.capture_end()
        except RuntimeError:  # CUDA has declared it invalid
            # Earlier releases of PyTorch leave the allocator capturing, and it then frees nothing
            # for the rest of the process. Later ones have seen to that, and refuse the first call.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
                torch._C._cuda_releasePool(self._device.index, pool)
                _abandoned.append(graph)
            raise

    def _renew_generator(self, state: torch.Tensor) -> None:
        """After a failed capture, a generator believes that it is still being captured."""
        self.generator = torch.Generator(self._device).set_state(state)
        torch.cuda.default_generators[self._device.index].graphsafe_set_state(self.generator)

    @contextmanager
    def watching_for_waits(self) -> Iterator[list[object]]:
        """Yield a list that is filled at the end with each wait of the host for the card."""
        waits: list[object] = []
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode(before)
        waits += [warning for warning in seen if "called a synchronizing" in str(warning.message)]

    def room_for(self, step: Callable[[], None], held_bytes: int) -> int:
        """Run `step`, and return how many lanes fit if each holds its memory and these bytes."""
        before = torch.cuda.memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        step()
        needed = torch.cuda.max_memory_allocated(self._device) - before + held_bytes
        whole = torch.cuda.mem_get_info(self._device)[1]
        return min(whole // _SHARE_OF_CARD // max(needed, 1), MOST_LANES)


@cache
def _stream(device: torch.device, _number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Make cuBLAS take its workspaces from the memory of the graph that is being captured.

    Those of the stream would not last as long as the graph. PyTorch frees them whenever it destroys
    any graph of that stream, and a replay would then write into some other tensor.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A graph that is freed during a capture would spoil it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
