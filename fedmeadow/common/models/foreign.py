"""Models that are not ours: a library's, or a user's own. Finds their head and their logits."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from fedmeadow.common.modalities.settings import library_of
from fedmeadow.common.models.spec import ModelSpec, is_factory, networks_of, task_of

_ONLY_LOGITS = (
    "it must return only the logits: the output of its last nn.Linear, one for each class"
)
Place = tuple[Any, ...]  # the keys that lead to a tensor in what a module returns


def last_linear(module: nn.Module) -> str:
    """Return the name of a module's last `nn.Linear`, or raise ValueError."""
    found: list[str] = [
        name for name, layer in module.named_modules() if isinstance(layer, nn.Linear) and name
    ]
    if not found:
        raise ValueError("it holds no nn.Linear to serve as the head")
    return found[-1]


def is_foreign(architecture: str) -> bool:
    """Say whether a model's name is that of a library's module or of a user's own."""
    return is_factory(architecture) or bool(library_of(architecture))


def make_module(spec: ModelSpec) -> nn.Module:
    """Return the module with its head, as its author wrote it."""
    networks = networks_of(spec)
    outputs = task_of(spec).outputs
    if not is_factory(spec.architecture):
        return networks.build(spec.architecture, outputs)
    path, name = spec.architecture.split(":")
    module = getattr(import_module(path), name)(num_classes=outputs, in_channels=networks.shape[0])
    if not isinstance(module, nn.Module):
        raise ValueError("it must return an nn.Module")
    return module


def adopt_module(spec: ModelSpec) -> tuple[nn.Module, str]:
    """Return a foreign module, changed to give its logits alone, and the name of its head."""
    networks = networks_of(spec)
    with networks.failures_named(spec.architecture):
        module = make_module(spec)
        inputs = torch.randn(2, *networks.shape)
        head, place = _find_head(module.eval(), inputs, task_of(spec).outputs)
    if is_factory(spec.architecture):
        with networks.failures_named(spec.architecture, " in training mode"):
            places = {False: place, True: _try_training_mode(module, inputs, head)}
        if any(places.values()):
            module.register_forward_hook(partial(_pick_logits, places))
    return module, head


def _find_head(module: nn.Module, inputs: Tensor, outputs: int) -> tuple[str, Place]:
    last = last_linear(module)
    found = _returned_layers(module, inputs)
    wanted = (len(inputs), outputs)
    heads = {name: place for name, (place, shape) in found.items() if shape == wanted}
    if heads.get(last) == ():
        return last, ()
    if len(heads) != 1:
        raise ValueError(_ONLY_LOGITS)
    return heads.popitem()


def _try_training_mode(module: nn.Module, inputs: Tensor, head: str) -> Place:
    """Return where the logits are in training mode.

    The module is left as it was, except that its infinite constants are made local.
    """
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    returned: list[Any] = []
    with module.register_forward_hook(lambda _module, _input, output: returned.append(output)):
        found = _returned_layers(module.train(), inputs)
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
            owner, _, attribute = name.rpartition(".")
            holder = module.get_submodule(owner)
            delattr(holder, attribute)
            holder.register_buffer(attribute, tensor.detach(), persistent=False)


@torch.no_grad()
def _returned_layers(module: nn.Module, inputs: Tensor) -> dict[str, tuple[Place, torch.Size]]:
    """Return the linear layers whose output the module gives as it is, with its place and shape."""
    outputs: dict[str, Tensor] = {}

    def keep(name: str, _layer: nn.Module, _input: object, output: Tensor) -> None:
        if output.ndim == 2:
            outputs[name] = output.clone()

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if name and isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
        returned = list(_tensors(module(inputs), ()))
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
        entries = output.items() if isinstance(output, Mapping) else enumerate(output)
        for key, inner in entries:
            yield from _tensors(inner, (*place, key))


def _pick_logits(places: dict[bool, Place], module: nn.Module, _input: object, output: Any) -> Any:
    for key in places[module.training]:
        output = output[key]
    return output
