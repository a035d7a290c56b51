from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from helpers import plain_plan, random_examples, tiny_model
from torch import nn
from torch.nn import functional as F

from fedmeadow.common.errors import PrivacyError
from fedmeadow.common.models.classifier import trainable
from fedmeadow.common.notices import UNSENT
from fedmeadow.common.privacy import noise
from fedmeadow.common.privacy.accountant import Gaussian
from fedmeadow.common.privacy.clipping import require_separate
from fedmeadow.common.training import dp_sgd
from fedmeadow.common.training.dp_sgd import train_privately


class Odd(nn.Module):
    """It mixes its batch, counts in a buffer, and branches on values, which vmap cannot."""

    def __init__(self, classes):
        super().__init__()
        self.hidden, self.out = nn.Linear(64, 8), nn.Linear(8, classes)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, images):
        features = self.hidden(images.flatten(1))
        if self.training and features.sum() != 0:
            self.seen += features.detach().sum()
        return self.out(features + features.mean(0))


def odd(num_classes, in_channels):
    return Odd(num_classes)


def move(model, examples, mechanism, clip):
    before = nn.utils.parameters_to_vector(p.contiguous() for p in trainable(model)).detach()
    train_privately(mechanism, clip, model, examples, plain_plan(lr=1.0))
    return before - nn.utils.parameters_to_vector(p.contiguous() for p in trainable(model)).detach()


def gradients(model, examples):
    model, rows = deepcopy(model).eval(), []
    for one in (examples[at : at + 1] for at in range(len(examples))):
        loss = F.cross_entropy(model(one.inputs), one.labels)
        rows.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, trainable(model))]))
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("name", "tune"),
    [("helpers:mlp", "all"), ("resnet8", "all"), ("resnet8", "head"), (f"{__name__}:odd", "all")],
)
def test_a_step_is_the_sum_of_clipped_gradients_over_the_expected_batch(name, tune, monkeypatch):
    model, examples = tiny_model(name).tune(tune), random_examples(12)
    drawn = [0, 2, 3, 5, 8, 11]
    monkeypatch.setattr(noise, "poisson_sample", lambda *_: torch.tensor(drawn).numpy())
    monkeypatch.setattr(dp_sgd, "_GRADIENT_VALUES", 1)  # so that the batch takes two passes
    each, buffers = gradients(model, examples)[drawn], deepcopy(dict(model.named_buffers()))
    clip = float(each.norm(dim=1).median())
    expected = (each * (clip / each.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0) / 3
    UNSENT.take()
    found = move(model, examples, Gaussian(0.0, 1, 0.25), clip)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(dict(model.named_buffers()), buffers, atol=0, rtol=0)
    assert bool(UNSENT.take()) == name.endswith("odd")


@pytest.mark.parametrize("tune", ["all", "head"])
def test_a_group_is_drawn_whole_and_adds_the_mean_of_its_clipped_gradients(tune, monkeypatch):
    model = tiny_model().tune(tune)
    groups = torch.tensor([7, 3, 7, 9, 7, 3, 7, 7, 20, 9, 7, 7])
    examples = replace(random_examples(12), groups=groups)
    asked = []

    def draw(count, _rate):
        asked.append(count)
        return torch.tensor([0, 1, 3]).numpy()

    monkeypatch.setattr(noise, "poisson_sample", draw)
    monkeypatch.setattr(dp_sgd, "_GRADIENT_VALUES", 1)  # so that a group takes two passes
    each = gradients(model, examples)
    clip = float(each.norm(dim=1).median())
    clipped = each * (clip / each.norm(dim=1, keepdim=True)).clamp(max=1)
    expected = sum(clipped[groups == group].mean(0) for group in (3, 7, 20)) / (4 * 0.5)
    found = move(model, examples, Gaussian(0.0, 1, 0.5), clip)
    assert asked == [4]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("tune", ["all", "head"])
def test_every_step_gets_its_noise_though_its_batch_is_empty(tune):
    model = tiny_model(classes=60).tune(tune)
    found = move(model, random_examples(10), Gaussian(3.0, 16, 1e-12), clip=1e-11)
    assert float(found.std()) == pytest.approx(3 * 4, rel=0.12)


def test_an_example_that_overflows_spoils_nothing():
    model, examples = tiny_model(), random_examples(5)
    broken = type(examples)(examples.inputs.float(), examples.labels)
    broken.inputs[0] = torch.inf
    expected = move(deepcopy(model), examples[1:], Gaussian(0.0), 1.0) * 4 / 5
    torch.testing.assert_close(move(model, broken, Gaussian(0.0), 1.0), expected)


def test_features_that_depend_on_the_batch_are_refused():
    require_separate(tiny_model("resnet8"))
    with pytest.raises(PrivacyError, match="depend on the rest of the batch"):
        require_separate(tiny_model(f"{__name__}:odd"))
