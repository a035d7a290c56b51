"""Models that are not ours: a library's, or a user's own. Finds their head and their logits."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from fedmeadow.common.errors import InputError, explain
from fedmeadow.common.models.architectures.libraries import LIBRARIES
from fedmeadow.common.models.spec import ModelSpec, is_factory, task_of

_ONLY_LOGITS = (
    "it must return only the logits: the output of its last nn.Linear, one for each class"
)
Place = tuple[Any, ...]  # the keys that lead to a tensor in what a module returns


def last_linear(module: nn.Module) -> str:
    found: list[str] = [
        name for name, m in module.named_modules() if isinstance(m, nn.Linear) and name
    ]
    if not found:
        raise ValueError("it holds no nn.Linear to serve as the head")
    return found[-1]


def make_module(spec: ModelSpec) -> nn.Module:
    """As its author wrote it."""
    path, name = spec.architecture.split(":")
    if path in LIBRARIES:
        return LIBRARIES[path].module(name, spec)
    module = getattr(import_module(path), name)(
        num_classes=task_of(spec).outputs, in_channels=spec.table_inputs or spec.channels
    )
    if not isinstance(module, nn.Module):
        raise ValueError("it must return an nn.Module")
    return module


def adopt_module(spec: ModelSpec) -> tuple[nn.Module, str]:
    """The module, which now returns its logits alone, and the name of its head."""
    with failures_named(spec):
        module = make_module(spec)
        shape = spec.channels, spec.image_size, spec.image_size
        images = torch.randn(2, *([spec.table_inputs] if spec.columns else shape))
        head, place = _find_head(module.eval(), images, task_of(spec).outputs)
    if is_factory(spec.architecture):
        with failures_named(spec, " in training mode"):
            places = {False: place, True: _try_training_mode(module, images, head)}
        if any(places.values()):
            module.register_forward_hook(partial(_pick_logits, places))
    return module, head


@contextmanager
def failures_named(spec: ModelSpec, when: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        size = f" It was given images of data.image-size = {spec.image_size}."
        size = f" It was given rows of {spec.table_inputs} inputs." if spec.columns else size
        raise InputError(
            f"model.name = '{spec.architecture}' cannot be used{when}: {explain(error)}"
            + size * isinstance(error, RuntimeError | AssertionError)
        ) from error


def _find_head(module: nn.Module, images: Tensor, classes: int) -> tuple[str, Place]:
    last = last_linear(module)
    found = _returned_layers(module, images)
    heads = {name: own[0] for name, own in found.items() if own[1] == (len(images), classes)}
    if heads.get(last) == ():
        return last, ()
    if len(heads) != 1:
        raise ValueError(_ONLY_LOGITS)
    return heads.popitem()


def _try_training_mode(module: nn.Module, images: Tensor, head: str) -> Place:
    """Leaves the module as it was, but that its infinite constants no longer travel."""
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    returned: list[Any] = []
    with module.register_forward_hook(lambda _module, _input, output: returned.append(output)):
        found = _returned_layers(module.train(), images)
    changed = set()
    for name, buffer in module.eval().named_buffers():
        if name in before and not torch.equal(buffer, before[name]):
            changed.add(name)
            buffer.data = before[name]
    _keep_infinities_local(module, changed)
    if isinstance(returned[-1], Tensor):
        return ()
    if head not in found:
        raise ValueError(_ONLY_LOGITS)
    return found[head][0]


def _keep_infinities_local(module: nn.Module, changing: set[str]) -> None:
    """An attention mask is no divergence. Every copy of the model builds it for itself."""
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor) and tensor.isinf().any():
            if tensor.requires_grad or name in changing:
                raise ValueError(f"'{name}' holds infinity, and is no constant. Make it finite")
            owner, _, own = name.rpartition(".")
            holder = module.get_submodule(owner)
            delattr(holder, own)
            holder.register_buffer(own, tensor.detach(), persistent=False)


@torch.no_grad()
def _returned_layers(module: nn.Module, images: Tensor) -> dict[str, tuple[Place, torch.Size]]:
    """The linear layers whose output the module returns as it is: where, and in what shape."""
    outputs: dict[str, Tensor] = {}

    def keep(name: str, _layer: nn.Module, _input: object, output: Tensor) -> None:
        if output.ndim == 2:
            outputs[name] = output.clone()

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if name and isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
        returned = list(_tensors(module(images), ()))
    if any(tensor.isnan().any() for _, tensor in returned):
        raise ValueError("it returns NaN before any training")
    return {
        name: (place, output.shape)
        for name, output in outputs.items()
        for place, tensor in returned
        if torch.equal(tensor, output)
    }


def _tensors(output: Any, place: Place) -> Iterator[tuple[Place, Tensor]]:
    if isinstance(output, Tensor):
        yield place, output
    elif isinstance(output, Mapping | tuple | list):
        for key, inner in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from _tensors(inner, (*place, key))


def _pick_logits(places: dict[bool, Place], module: nn.Module, _input: object, output: Any) -> Any:
    for key in places[module.training]:
        output = output[key]
    return output
