import math
from copy import deepcopy

import pytest
import torch
from helpers import (
    assert_close,
    assert_same,
    descend,
    part,
    plain_plan,
    random_examples,
    tiny_model,
    train_with,
)
from torch.nn import functional as F

from fedmeadow.common.models.classifier import to_arrays
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.training.plan import Batch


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

    descend(model.parameters(), loss)
    assert_close(trained_by("fedprox", mu=2.0), model.arrays())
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
    descend(model.parameters(), loss)
    assert_close(trained_by("moon", view=view), model.arrays())
    assert_close(view["private"], to_arrays(model.backbone.state_dict()))


def test_moons_first_round_adds_log_two_and_no_gradient():
    assert_close(trained_by("moon"), trained_by("fedavg"))
    model = tiny_model()
    local, _ = train_with(part("moon", mu=1.0), deepcopy(model), EXAMPLES)
    batch = Batch(EXAMPLES.inputs, EXAMPLES.labels, model.features(EXAMPLES.inputs), None)
    assert local.plan.terms[0](batch).item() == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    ("name", "offsets"),
    [("balanced-softmax", [math.log(16), 0, 0]), ("fedlc", [-0.5, -1, -100])],
)
def test_logit_offsets_follow_the_counts_and_apply_in_training_only(name, offsets):
    examples = Examples(random_examples(17).inputs, torch.tensor([0] * 16 + [1]))
    model, expected = tiny_model(), tiny_model()
    train_with(part(name), model, examples, plain_plan(epochs=3))
    shift = torch.tensor(offsets)
    descend(
        expected.parameters(),
        lambda: F.cross_entropy(expected(examples.inputs) + shift, examples.labels),
    )
    assert_close(model.arrays(), expected.arrays())


@pytest.mark.parametrize("name", ["balanced-softmax", "fedlc"])
def test_equal_counts_give_plain_cross_entropy(name):
    examples, models = Examples(EXAMPLES.inputs, torch.arange(12) % 3), [tiny_model(), tiny_model()]
    for method, model in zip((name, "fedavg"), models, strict=True):
        train_with(part(method), model, examples)
    assert_close(models[0].arrays(), models[1].arrays())
