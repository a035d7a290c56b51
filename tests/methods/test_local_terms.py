import math
from copy import deepcopy

import pytest
import torch
from helpers import (
    assert_close,
    assert_same,
    part,
    plain_plan,
    random_examples,
    tiny_model,
    train_with,
)
from torch.nn import functional as F

from fedmeadow.common.models.classifier import to_arrays
from fedmeadow.common.training import Batch


def descend(model, loss, steps):
    for _ in range(steps):
        gradients = torch.autograd.grad(loss(), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= 0.1 * gradient
    return model.arrays()


def trained_by(name, steps=3, view=None, **options):
    model = tiny_model()
    train_with(part(name, **options), model, EXAMPLES, plain_plan(epochs=steps), **view or {})
    return model.arrays()


EXAMPLES = random_examples(12)


def test_fedprox_descends_its_formula():
    model, start = tiny_model(), tiny_model()

    def loss():
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        distance = sum((now - then.detach()).square().sum() for now, then in pairs)
        return F.cross_entropy(model(EXAMPLES.inputs), EXAMPLES.labels) + 2.0 / 2 * distance

    assert_close(trained_by("fedprox", mu=2.0), descend(model, loss, 3))
    assert_same(trained_by("fedprox", mu=0.0), trained_by("fedavg"))


def test_moon_descends_the_contrastive_loss():
    model, start, last = tiny_model(), tiny_model(), tiny_model()
    train_with(part("fedavg"), last, random_examples(9, seed=5), plain_plan(epochs=9))

    def loss():
        features = model.features(EXAMPLES.inputs)
        near = [F.cosine_similarity(features, m.extract(EXAMPLES.inputs)) for m in (start, last)]
        contrast = F.cross_entropy(torch.stack(near, 1) / 0.5, torch.zeros(12, dtype=int))
        return F.cross_entropy(model.head(features), EXAMPLES.labels) + 5 * contrast

    view = {"private": to_arrays(last.backbone.state_dict())}
    assert_close(trained_by("moon", view=view), descend(model, loss, 3))
    assert_close(view["private"], to_arrays(model.backbone.state_dict()))


def test_moons_first_round_adds_log_two_and_no_gradient():
    assert_close(trained_by("moon"), trained_by("fedavg"))
    model = tiny_model()
    local, _ = train_with(part("moon", mu=1.0), deepcopy(model), EXAMPLES)
    batch = Batch(EXAMPLES.inputs, EXAMPLES.labels, model.features(EXAMPLES.inputs), None)
    assert local.plan.terms[0](batch).item() == pytest.approx(math.log(2))
