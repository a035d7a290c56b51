"""How a model takes images."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedmeadow.common.config.data_table import Augmentation
from fedmeadow.common.errors import InputError, explain
from fedmeadow.common.modalities.images import augmentation
from fedmeadow.common.modalities.images.architectures import ARCHITECTURES
from fedmeadow.common.modalities.images.libraries import LIBRARIES
from fedmeadow.common.modalities.images.spec import ImageSpec, check_size
from fedmeadow.common.modalities.images.trial import try_one_batch
from fedmeadow.common.modalities.inputs import Export, Inputs, Networks
from fedmeadow.common.text import printable

_CHUNK_PIXELS = 1 << 17  # 128 images of 32 x 32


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


class ImageInputs(Inputs):
    """Images of one shape and scale."""

    def __init__(self, spec: ImageSpec) -> None:
        self.spec = spec
        self.chunk = max(_CHUNK_PIXELS // spec.image_size**2, 16)

    def preprocessing(self) -> nn.Module:
        return Pixels(torch.tensor(self.spec.mean), torch.tensor(self.spec.std))

    def probes(self) -> Tensor:
        """Return a black image, a white one and noise."""
        shape = (self.spec.image_size, self.spec.image_size, self.spec.channels)
        noise = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
        return torch.stack([torch.zeros_like(noise), torch.full_like(noise, 255), noise]).byte()

    def draw_augmentation(
        self, policy: Augmentation, count: int, generator: torch.Generator
    ) -> Tensor:
        return augmentation.draw(policy, count, generator)

    def augment(self, policy: Augmentation, batch: Tensor, draws: Tensor) -> Tensor:
        return augmentation.augment(policy, batch, draws)

    def shift(self, batch: Tensor, most: int, generator: torch.Generator) -> Tensor:
        return augmentation.shift(batch, most, generator)


class ImageNetworks(Networks):
    """The built-in networks for images, and those of timm and torchvision."""

    def __init__(self, spec: ImageSpec) -> None:
        self.spec = spec
        self.inputs = ImageInputs(spec)
        self.shape = (spec.channels, spec.image_size, spec.image_size)
        self.given = f"images of data.image-size = {spec.image_size}"

    def build(self, architecture: str, outputs: int) -> nn.Module:
        check_size(architecture, self.spec.image_size)
        if architecture in ARCHITECTURES:
            return ARCHITECTURES[architecture](self.spec, outputs)
        library, name = architecture.split(":")
        return LIBRARIES[library].module(name, self.spec, outputs)

    def download(self, architecture: str) -> Mapping[str, Tensor]:
        library, name = architecture.split(":")
        try:
            return LIBRARIES[library].download(name, self.spec)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The weights of '{architecture}' could not be downloaded. Without a connection, "
                "set model.name to that and model.pretrained to a safetensors file of them. "
                f"{printable(explain(error), 300)}"
            ) from None

    def try_out(self, architecture: str, body: nn.Module, head: nn.Module, strict: bool) -> None:
        try_one_batch(self, architecture, body, head, strict)

    def export(self, backbone: nn.Module) -> Export:
        side = self.spec.image_size
        return Export(
            inputs={"images": self.inputs.probes()},
            metadata={"rendering": self.spec.rendering.model_dump_json()},
            in_words=f"uint8 images of shape (N, {side}, {side}, {self.spec.channels})",
        )
