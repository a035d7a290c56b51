"""How a model takes images, and the trial of one that is not ours on one batch."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fedmeadow.common.device import seeded
from fedmeadow.common.errors import InputError, explain
from fedmeadow.common.modalities.images import augmentation
from fedmeadow.common.modalities.images.architectures import ARCHITECTURES
from fedmeadow.common.modalities.images.libraries import library_model
from fedmeadow.common.modalities.images.spec import ImageSpec, check_size
from fedmeadow.common.modalities.inputs import Export, Networks
from fedmeadow.common.modalities.published.lora import add_adapters
from fedmeadow.common.modalities.settings import library_of
from fedmeadow.common.notices import tell
from fedmeadow.common.text import printable

_CHUNK_PIXELS = 1 << 17  # 128 images of 32 x 32
_SMALLEST_PATCH = 4
_MOST_UNSEEN = 0.25  # of a side; pooling often loses a row or two


class Pixels(nn.Module):
    """Turns (N, H, W, C) pixels from 0 to 255 into normalised (N, C, H, W), channels last."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Return the normalised images."""
        return (images.float() * self.scale + self.shift).permute(0, 3, 1, 2)


class ImageNetworks(Networks):
    """The built-in networks and the libraries', on images of one shape and scale."""

    draw_augmentation = staticmethod(augmentation.draw)
    augment = staticmethod(augmentation.augment)
    augments_each_row_alone = staticmethod(augmentation.is_by_row)
    shift = staticmethod(augmentation.shift)

    def __init__(self, spec: ImageSpec) -> None:
        self.spec = spec
        self.shape = (spec.channels, spec.image_size, spec.image_size)
        self.given = f"images of data.image-size = {spec.image_size}"
        self.chunk = max(_CHUNK_PIXELS // spec.image_size**2, 16)
        self.can_thaw = not spec.lora_rank

    def preprocessing(self) -> nn.Module:
        return Pixels(torch.tensor(self.spec.mean), torch.tensor(self.spec.std))

    def probes(self) -> Tensor:
        """Return a black image, a white one and noise."""
        shape = (self.spec.image_size, self.spec.image_size, self.spec.channels)
        noise = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
        return torch.stack([torch.zeros_like(noise), torch.full_like(noise, 255), noise]).byte()

    def build(self, architecture: str, outputs: int) -> nn.Module:
        check_size(architecture, self.spec.image_size)
        if architecture in ARCHITECTURES:
            return ARCHITECTURES[architecture](self.spec, outputs)
        module = library_model(architecture).module(self.spec, outputs)
        if self.spec.lora_rank:
            add_adapters(module.get_submodule("body"), self.spec.lora_rank)
        return module

    def download(self, architecture: str) -> Mapping[str, Tensor]:
        try:
            return library_model(architecture).download(self.spec)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The weights of '{architecture}' could not be downloaded. Without a connection, "
                "set model.name to that and model.pretrained to a safetensors file of them. "
                f"{printable(explain(error), 300)}"
            ) from None

    def try_out(self, architecture: str, body: nn.Module, head: nn.Module, strict: bool) -> None:
        """Refuse a model that fails, and if `strict` one that sees only a part of an image."""
        size = self.spec.image_size
        with seeded(0):
            images = torch.rand(4, size, size, self.spec.channels).mul(255).requires_grad_()
            with self.failures_named(architecture, " in training mode"):
                patch = _train_once(body, head, images)
            with self.failures_named(architecture, " in evaluation mode"):
                if head(body.eval()(images[:1].detach())).shape != (1, head.out_features):
                    raise ValueError("a batch of one image loses its first axis. Avoid squeeze()")
        seen = size if library_of(architecture) else _side_seen(images.grad)
        if patch and size % patch:
            seen = size - size % patch
            cure = f"Set data.image-size = {seen + patch}."
        elif seen <= (1 - _MOST_UNSEEN) * size:
            cure = "Set data.image-size to a multiple of its patches, or data.strict = false."
        else:
            return
        fault = f"model.name = '{architecture}' sees only {seen} of {size} pixels a side. {cure}"
        if strict:
            raise InputError(fault)
        tell(fault)

    def export(self, backbone: nn.Module) -> Export:
        side = self.spec.image_size
        return Export(
            inputs={"images": self.probes()},
            metadata={"rendering": self.spec.rendering.model_dump_json()},
            in_words=f"uint8 images of shape (N, {side}, {side}, {self.spec.channels})",
        )


def _train_once(body: nn.Module, head: nn.Module, images: Tensor) -> int:
    """Return the side of the patches into which the model cuts an image, or 0."""
    patches = [0]

    def measure(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        assert isinstance(layer, nn.Conv2d)
        side = layer.kernel_size[0]
        tiles = layer.stride == layer.kernel_size == (side, side) and layer.padding == (0, 0)
        sees_the_image = bool(inputs) and inputs[0].shape[2:] == images.shape[1:3]
        if tiles and sees_the_image and side >= _SMALLEST_PATCH:
            patches.append(side)

    with ExitStack() as hooks:
        for layer in body.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(measure))
        features = body.train()(images)
    logits = head(features)
    if logits.shape != (len(images), head.out_features):
        raise ValueError(f"it gives {len(images)} images logits of the shape {tuple(logits.shape)}")
    if features.requires_grad:  # not through the head, which may start at zero
        (features * torch.randn_like(features)).sum().backward()
    for name, parameter in body.get_submodule("backbone").named_parameters():
        if parameter.grad is not None and not parameter.grad.isfinite().all():
            raise ValueError(f"the gradient of '{name}' is NaN or infinite")
    return max(patches)


def _side_seen(gradient: Tensor | None) -> int:
    """Return the side up to the last row or column that counts, or any without a gradient."""
    if gradient is None or not gradient.any():
        return 1 << 30
    counts = gradient.ne(0).any(0).any(-1)
    return min(int(counts.any(axis).nonzero().max()) + 1 for axis in (0, 1))
