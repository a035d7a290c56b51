"""FedFTG's generator (Zhang et al., 2022): proxy images for a server that has none."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.device import seeded
from fedmeadow.common.models.classifier import to_arrays, to_tensors
from fedmeadow.common.models.spec import ModelSpec

STUDENT_STEPS = 5  # on each generated batch
_NOISE = 100
_LR = 0.01

Predictor = Callable[[Tensor], Tensor]


class _Network(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        size = spec.image_size
        self.side = max(spec.image_size // 4, 1)
        self.from_noise = nn.Linear(_NOISE, 64 * self.side**2)
        self.from_label = nn.Linear(len(spec.classes), 64 * self.side**2)
        layers: list[nn.Module] = [nn.BatchNorm2d(128, track_running_stats=False)]
        for side, channels in ((max(size // 2, 1), 128), (size, 64)):
            layers += [nn.Upsample(side), nn.Conv2d(128, channels, 3, padding=1)]
            layers += [nn.BatchNorm2d(channels, track_running_stats=False), nn.LeakyReLU(0.2)]
        self.draw = nn.Sequential(
            *layers,
            nn.Conv2d(64, spec.channels, 3, padding=1),
            nn.Tanh(),
            nn.BatchNorm2d(spec.channels, affine=False, track_running_stats=False),
        )

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        one_hot = F.one_hot(labels, self.from_label.in_features).float()
        maps = torch.cat([self.from_noise(noise), self.from_label(one_hot)], dim=1)
        images: Tensor = self.draw(maps.view(-1, 128, self.side, self.side))
        return images


def sameness(images: Tensor, noise: Tensor) -> Tensor:
    """Return a loss that is near 1 if different noise gives the same image."""
    pixels = images.flatten(1)
    apart = torch.cdist(pixels, pixels, p=1) / pixels.shape[1]
    return torch.exp(-(apart * torch.cdist(noise, noise).square() / noise.shape[1]).mean())


def hardness(teacher: Tensor, student: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
    """Return one teacher's loss, which is low if it knows the labels and the student differs."""
    recognised = F.cross_entropy(teacher, labels, reduction="none")
    return (shares * (recognised - (student - teacher.detach()).abs().mean(1))).mean()


class ProxyGenerator:
    """A generator in training. `counts` has a row of class counts for each teacher."""

    def __init__(
        self, spec: ModelSpec, counts: Array, state: Arrays, seed: int, device: torch.device
    ) -> None:
        with seeded(seed):
            self._network = _Network(spec).to(device)
        if state:
            self._network.load_state_dict(to_tensors(state))
        self._counts = torch.tensor(counts, dtype=torch.float32).clamp(min=0) + 1e-9
        self._draws = torch.Generator().manual_seed(seed)
        self._device = device
        self._optimiser = torch.optim.Adam(self._network.parameters(), _LR)

    def advance(self, student: Predictor, teachers: Iterable[Predictor], count: int) -> Tensor:
        """Take one step on fresh noise and labels, and return their images after it."""
        pooled = self._counts.sum(0)
        drawn = torch.multinomial(pooled, count, replacement=True, generator=self._draws)
        noise = torch.randn(count, _NOISE, generator=self._draws).to(self._device)
        labels = drawn.to(self._device)
        shares = (self._counts / pooled)[:, drawn].to(self._device)

        images = self._network(noise, labels)
        # The gradient is gathered at the images and the student's logits, a teacher at a time.
        inputs = images.detach().requires_grad_()
        predicted = student(inputs)
        logits = predicted.detach().requires_grad_()
        sameness(inputs, noise).backward()
        for teacher, share in zip(teachers, shares, strict=True):
            hardness(teacher(inputs), logits, labels, share).backward()
        predicted.backward(logits.grad, inputs=[inputs])
        self._optimiser.zero_grad()
        images.backward(inputs.grad)
        self._optimiser.step()
        with torch.no_grad():
            made: Tensor = self._network(noise, labels)
        return made

    def arrays(self) -> Arrays:
        """Return the generator's weights, for the next round's `state`."""
        return to_arrays(self._network.state_dict())
