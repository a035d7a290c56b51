"""A stand-in for a CUDA card, for machines that have none. `pytest --stand-in-card` installs it.

Its tensors say `cuda:0` and compute on the CPU. As on a card, they do not mix with CPU tensors,
NumPy or CPU generators, and autocast uses CUDA's lists. A graph replays the recorded operators on
the recorded memory, and refuses a wait during its capture. All streams run in the order of the
calls. `counting` tells how many operators ran and where the host waited.

It needs PyTorch's CUDA build on Linux, and uses private calls of version 2.14. It cannot be
uninstalled, and child processes do not inherit it.
"""

import ctypes
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import torch

aten = torch.ops.aten
CARD = torch.device("cuda", 0)
CPU = torch.device("cpu")

_READS_BACK = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount"}
_READS_BACK |= {"unique_dim", "unique_consecutive", "_linalg_check_errors", "linalg_matrix_exp"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FACTORIES = ["empty.memory_format", "empty_strided", "_efficientzerotensor", "linspace"]
_FACTORIES += ["arange", "arange.start", "arange.start_step", "eye", "eye.m"]
_FACTORIES += ["randperm", "randperm.generator", "triu_indices", "tril_indices"]

_state = SimpleNamespace(capturing=None, debug_mode=0, counts=[], kept_alive=[])
_state.generator = torch.Generator()
_state.fills_pool = False  # whether the allocator believes that a capture is under way


@dataclass
class Counts:
    """What the card was asked to do. `calls` and `waits` count by operator and by line."""

    calls: Counter = field(default_factory=Counter)  # outside graphs, and without views
    waits: Counter = field(default_factory=Counter)
    captures: int = 0
    replays: int = 0


@contextmanager
def counting():
    """Yield the `Counts` of the block, which grow as it runs."""
    _state.counts.append(Counts())
    try:
        yield _state.counts[-1]
    finally:
        _state.counts.pop()


class OnCard(torch.Tensor):
    """A tensor that claims to be on the card. Its values are in `held`, on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=CARD
        )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, _types, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.held = other.held

    def __repr__(self):
        return f"OnCard({self.held!r})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin.__dict__ |= {name: value for name, value in self.__dict__.items() if name != "held"}
        return memo.setdefault(id(self), twin)

    def data_ptr(self):
        return self.held.data_ptr()

    def record_stream(self, _stream):
        pass

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("NumPy cannot read a tensor on cuda:0")
        return self.detach().cpu().numpy()


def _tensors(tree):
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in _tensors(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _map_tensors(change, tree):
    if isinstance(tree, list | tuple):
        return type(tree)([_map_tensors(change, branch) for branch in tree])
    return change(tree) if isinstance(tree, torch.Tensor) else tree


def _held(tensor):
    return tensor.held if isinstance(tensor, OnCard) else tensor


def _wait(cause):
    """Note that the host waits for the card here."""
    if _state.capturing:
        _state.capturing.is_valid = False
        raise RuntimeError(f"CUDA error: a wait during capture ({cause})")
    for counts in _state.counts:
        counts.waits[f"{_calling_line()} {cause}"] += 1
    if _state.debug_mode:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


def _calling_line():
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("fedmeadow."):
            return f"{module}:{line}"
    return "a test"


def _check_rules(operator, args, kwargs, tensors):
    """Fail where a card would fail, and wait where it would wait."""
    name = operator._opname
    on_host = [tensor for tensor in tensors if not isinstance(tensor, OnCard)]
    if name in ("copy_", "_foreach_copy_"):
        if on_host and not (kwargs.get("non_blocking") or any(args[2:])):
            _wait("copy to the host" if on_host[0] is tensors[0] else "copy to the card")
        return
    if name == "_to_copy" and kwargs.get("device") == CPU:
        if not kwargs.get("non_blocking"):
            _wait("copy to the host")
        return
    if name in _INDEXING and isinstance(args[0], OnCard):
        indices = _tensors(args[1])
        fills = name != "index" and len(indices) == 1 and args[2].numel() == 1 and args[2].is_cpu
        if any(index.is_cpu or (index.dtype == torch.bool and not fills) for index in indices):
            _wait("indexing")
        on_host = [tensor for tensor in on_host if not any(tensor is i for i in indices)]
    written = tensors[0] if operator._schema.is_mutable or name in _INDEXING else None
    if any(tensor.ndim or tensor is written for tensor in on_host):
        raise RuntimeError(f"{operator} got tensors on both cuda:0 and cpu")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operator} got a CPU generator for a tensor on cuda:0")
    if name.startswith("_fused_"):  # CUDA's kernels walk all lists with one layout
        for group in zip(*filter(None, args[:3]), strict=True):
            layouts = set(map(_layout, group))
            if len(layouts) > 1:
                raise RuntimeError(f"{operator} got tensors of different layouts: {layouts}")
    if name in _READS_BACK:
        _wait(name)


def _layout(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.dtype, *(stride for size, stride in steps if size > 1)


def _run(operator, /, *args, **kwargs):
    """Compute an operator on the CPU, and return its results as tensors on the card."""
    tensors = _tensors((args, *kwargs.values()))
    _check_rules(operator, args, kwargs, tensors)
    held_args = _map_tensors(_held, args)
    held_kwargs = {name: _map_tensors(_held, value) for name, value in kwargs.items()}
    if "device" in kwargs:
        held_kwargs["device"] = CPU
    held_kwargs.pop("pin_memory", None)
    call = partial(_kernel(operator), *held_args, **held_kwargs)

    graph = _state.capturing
    if graph:
        graph.save_written(operator, held_args, held_kwargs)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        call = partial(_drawing_from, _state.generator, call)
    result = call()
    if not (operator.is_view or operator._opname.startswith("empty")):
        if graph:
            graph.steps.append((call, result))
        else:
            for counts in _state.counts:
                counts.calls[operator._opname] += 1
    if kwargs.get("device") == CPU:
        return result
    given = {id(_held(tensor)): tensor for tensor in tensors}
    return _map_tensors(partial(_on_card, operator, given), result)


def _drawing_from(generator, call):
    """The card has a generator of its own. A graph keeps to the one that it was captured with."""
    of_cpu = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return call()
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_cpu)


def _on_card(operator, given, result):
    """Wrap a result. An operator that works in place returns the very tensor that it was given."""
    argument = given.get(id(result))
    if argument is None:
        return OnCard(result)
    if not operator._schema.is_mutable:
        return OnCard(result.detach())
    resized = (argument.shape, argument.stride()) != (result.shape, result.stride())
    if resized and isinstance(argument, OnCard):
        argument.data = OnCard(result)
    return argument


def _kernel(operator):
    return _fused_sgd if operator._opname == "_fused_sgd_" else operator


def _fused_sgd(*lists, lr, **options):
    """Only CUDA's kernel takes the rate as a tensor."""
    aten._fused_sgd_.default(*lists, lr=float(lr), **options)


class Graph:
    """A capture computes nothing on a card, so whatever it wrote here is put back at its end."""

    def __init__(self):
        self.steps = []
        self.is_valid = True
        self._saved = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        _state.capturing = self
        _state.fills_pool = True
        self._generator_state = _state.generator.get_state()
        for counts in _state.counts:
            counts.captures += 1

    def save_written(self, operator, args, kwargs):
        arguments = operator._schema.arguments
        given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
        for argument in arguments:
            is_written = argument.alias_info and argument.alias_info.is_write
            if is_written or argument.name.startswith("running_"):  # BatchNorm does not declare it
                for tensor in _tensors(given.get(argument.name)):
                    self._saved.append((tensor, tensor.clone()))

    def capture_end(self):
        _state.capturing = None
        _state.generator.set_state(self._generator_state)
        while self._saved:
            tensor, before = self._saved.pop()
            tensor.copy_(before)
        if not self.is_valid:  # PyTorch 2.9 then tells its allocator nothing
            raise RuntimeError("CUDA error: operation failed due to a previous error")
        _state.fills_pool = False

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        for counts in _state.counts:
            counts.replays += 1
        for call, recorded in self.steps:
            for old, new in zip(_tensors(recorded), _tensors(call()), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def _capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    _wait("synchronize")  # as `torch.cuda.graph` does
    graph.capture_begin(pool, capture_error_mode)
    try:
        yield
    finally:
        graph.capture_end()


class Event:
    """Work is done as it is called, so an event has always happened."""

    def __init__(self, *_, **__):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        _wait("synchronize an event")


class Stream(nullcontext):
    """Work is done as it is called, so one stream never has to wait for another."""

    device = CARD

    def __init__(self, device=None, priority=0):
        super().__init__(self)

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        return event or Event()

    def synchronize(self):
        _wait("synchronize a stream")


def _attention(query, key, value, attn_mask=None, *args, **kwargs):
    """PyTorch would ask the card which kernel suits it."""
    if not query.is_cuda:
        on_cpu = torch._C._nn.scaled_dot_product_attention
        return on_cpu(query, key, value, attn_mask, *args, **kwargs)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    plain = aten._scaled_dot_product_attention_math
    return plain(query, key, value, attn_mask, *args, **kwargs)[0]


def _claim_a_context():
    """Autograd asks the driver for one. So CUDA's hooks get a copy of their table of methods."""
    library = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")
    get_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks = get_hooks()
    table = (ctypes.c_void_p * 80).from_buffer_copy(ctypes.string_at(hooks[0] - 16, 640))
    say_yes = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    table[2 + 4] = ctypes.cast(say_yes, ctypes.c_void_p)  # hasPrimaryContext, after a header of two
    hooks[0] = ctypes.addressof(table) + 16
    _state.kept_alive += [table, say_yes]


def _replace_factories():
    library = torch.library.Library("aten", "IMPL")
    _state.kept_alive.append(library)
    with warnings.catch_warnings(action="ignore"):
        for title in _FACTORIES:
            name, _, overload = title.partition(".")
            operator = getattr(getattr(aten, name), overload or "default")
            library.impl(title, partial(_run, operator), "CUDA")


def _without_pinning(factory):
    return lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs)


def _empty_cache():
    if _state.fills_pool:
        raise RuntimeError("the allocator frees nothing during a capture")


def _replace_cuda_module():
    answers = {"is_available": True, "device_count": 1, "current_device": 0}
    answers |= {"is_bf16_supported": True, "get_device_capability": (9, 0)}
    answers |= {"current_stream": Stream(), "default_stream": Stream()}
    answers |= dict.fromkeys(("_lazy_init", "set_device", "graph_pool_handle"))
    answers |= {"mem_get_info": (80 << 30, 80 << 30), "reset_peak_memory_stats": None}
    answers |= {"memory_allocated": 0, "max_memory_allocated": 0}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, _answer=answer, **__: _answer)
    torch.cuda.empty_cache = _empty_cache
    torch._C._cuda_endAllocateToPool = lambda *_: setattr(_state, "fills_pool", False)
    torch._C._cuda_releasePool = lambda *_: None
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = _capturing
    torch.cuda.Stream = Stream
    torch.cuda.Event = Event
    torch.cuda.stream = nullcontext
    torch.cuda.synchronize = lambda device=None: _wait("synchronize")
    torch.cuda.is_current_stream_capturing = lambda: bool(_state.capturing)
    torch.cuda.get_sync_debug_mode = lambda: _state.debug_mode
    torch.cuda.set_sync_debug_mode = partial(setattr, _state, "debug_mode")


class _MakesCpuGenerators(type):
    """A subclass of `torch.Generator` would crash Python as it exits."""

    real = torch.Generator

    def __call__(cls, device="cpu"):
        return cls.real()

    def __instancecheck__(cls, value):
        return isinstance(value, cls.real)


def _replace_generators():
    default = SimpleNamespace(
        graphsafe_get_state=lambda: _state.generator,
        graphsafe_set_state=partial(setattr, _state, "generator"),
    )
    torch.cuda.default_generators = (default,)
    torch.cuda.manual_seed = lambda seed: _state.generator.manual_seed(seed)
    torch.cuda.manual_seed_all = torch.cuda.manual_seed
    torch.cuda.get_rng_state = lambda device=None: _state.generator.get_state()
    torch.cuda.set_rng_state = lambda state, device=None: _state.generator.set_state(state)
    torch.Generator = _MakesCpuGenerators("Generator", (), {})


def install():
    """Give this process the card, for good."""
    if _state.kept_alive:
        return
    _replace_factories()
    torch._C._ensureCUDADeviceGuardSet()
    _claim_a_context()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)  # `to` keeps a parameter's identity
    torch.backends.cudnn.enabled = False
    torch.nn.functional.scaled_dot_product_attention = _attention
    torch.Tensor.pin_memory = torch.Tensor.clone
    for name in ("empty", "empty_like", "zeros", "tensor"):
        setattr(torch, name, _without_pinning(getattr(torch, name)))
    _replace_cuda_module()
    _replace_generators()
