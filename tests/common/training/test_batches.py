from copy import deepcopy

import pytest
import torch
from helpers import assert_close, plain_plan, random_examples, tiny_model
from torch.nn import functional as F

from fedmeadow.common.models.examples import Examples
from fedmeadow.common.training.batches import batches
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import MixedIn


def numbered(count, first=0):
    """Return examples whose label and pixels are their own number."""
    labels = torch.arange(first, first + count)
    inputs = torch.zeros_like(random_examples(count).inputs) + labels.byte().view(-1, 1, 1, 1)
    return Examples(inputs, labels)


def test_steps_go_through_whole_shuffles_whatever_the_epochs():
    drawn = batches(tiny_model(), numbered(10), plain_plan(batch_size=4, steps=7, epochs=50))
    labels = [labels.tolist() for _, labels in drawn]
    assert list(map(len, labels)) == [4, 4, 2, 4, 4, 2, 4]
    first, second = (torch.tensor([n for b in labels[at : at + 3] for n in b]) for at in (0, 3))
    assert sorted(first) == sorted(second) == list(range(10))
    assert not first.equal(second)


def test_a_client_without_examples_makes_no_step():
    assert not list(batches(tiny_model(), numbered(0), plain_plan(steps=3)))


def test_mixed_in_examples_follow_each_batch_by_their_chances():
    plan = plain_plan(batch_size=4, epochs=100)
    others = numbered(3, first=100)
    plan.mixed_in = MixedIn(others.inputs, others.labels, torch.tensor([3.0, 0, 1]), 5)
    drawn = list(batches(tiny_model(), numbered(10), plan))
    assert all(inputs[:, 0, 0, 0].equal(labels.byte()) for inputs, labels in drawn)
    own = torch.cat([labels[:-5] for _, labels in drawn])
    added = torch.cat([labels[-5:] for _, labels in drawn])
    assert own.bincount().tolist() == [100] * 10
    assert ((added - 100).bincount() / 1500).tolist() == pytest.approx([0.75, 0, 0.25], abs=0.04)


def test_an_ascent_takes_the_gradient_uphill_and_moves_the_statistics_once():
    model = tiny_model("convnet").train()
    examples = random_examples(8)
    expected = deepcopy(model)

    def gradients(of):
        loss = F.cross_entropy(of(examples.inputs), examples.labels)
        return torch.autograd.grad(loss, list(of.parameters()))

    slopes = gradients(expected)
    length = torch.cat([slope.flatten() for slope in slopes]).norm()
    uphill = deepcopy(expected)
    for weight, slope in zip(uphill.parameters(), slopes, strict=True):
        weight.data += 0.5 * slope / length
    for weight, slope in zip(expected.parameters(), gradients(uphill), strict=True):
        weight.data -= 0.1 * slope
    plan = plain_plan(batch_size=8, lr=0.1, momentum=0.0)
    plan.ascent = 0.5
    train(model, examples, plan)
    assert_close(model.arrays(), expected.arrays(), atol=1e-5)
