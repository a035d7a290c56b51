"""LoRA: beside each linear layer of a frozen transformer, a product of two thin matrices trains."""

from collections.abc import Mapping

from torch import Tensor, nn

from fedmeadow.common.errors import InputError, import_extra

_SCALE = 2  # of an adapter's output, whatever its rank
_ADAPTED = ".base_layer."  # where peft moves a layer's own weights
_DOWN = ".lora_A.default."
_UP = ".lora_B.default."


def add_adapters(module: nn.Module, rank: int) -> None:
    """Freeze a module, and give its linear layers adapters of this rank. With 0, do nothing."""
    if not rank:
        return
    peft = import_extra("peft", "transformers", 'model.tune = "lora"')
    adapters = peft.LoraConfig(r=rank, lora_alpha=_SCALE * rank, target_modules="all-linear")
    try:
        peft.inject_adapter_in_model(adapters, module)
    except ValueError:
        raise InputError(
            'model.tune = "lora" adapts the linear layers of a transformer, and this model has '
            'none. Choose a transformer, or set model.tune to "all" or "head".'
        ) from None


def published_name(name: str) -> str | None:
    """Return an array's name as it is without adapters, or None for one of an adapter."""
    return None if _DOWN in name or _UP in name else name.replace(_ADAPTED, ".")


def merged(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights of a model without adapters that computes the same."""
    plain = {}
    for name, tensor in state.items():
        published = published_name(name)
        if published is None:
            continue
        down = state.get(name.replace(_ADAPTED, _DOWN)) if _ADAPTED in name else None
        if down is not None:
            tensor = tensor + _SCALE * state[name.replace(_ADAPTED, _UP)] @ down
        plain[published] = tensor
    return plain
