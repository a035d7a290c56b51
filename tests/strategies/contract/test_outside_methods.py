"""Methods written with public names alone."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    assert_same,
    checkpoint,
    mlp,
    private_state,
    quick_run,
    tiny_model,
    weights,
)
from outside import install
from torch.nn import functional as F

from fedmeadow.api import InputError, RunError
from fedmeadow.methods import CoordinateWise, GradientTerm, Part, Reducer, Reduction, Slot, Trained

ONE_ROUND = {"rounds": 1, "model.name": "convnet", "data.limit": 200}


class Focal(Part):
    name = "focal"

    def train(self, local, proceed):
        local.plan.criterion = lambda logits, labels: F.cross_entropy(logits, labels) ** 2
        return proceed()


class Smooth(Part):
    name = "smooth"

    def train(self, local, proceed):
        local.plan.criterion = partial(F.cross_entropy, label_smoothing=0.5)
        return proceed()


class Squared(Part):
    name = "squared"

    def train(self, local, proceed):
        earlier = local.plan.criterion
        local.plan.criterion = lambda logits, labels: earlier(logits, labels) ** 2
        return proceed()


class Declared(Smooth):
    name, slots = "declared", frozenset({Slot.LOSS})


class Shifted(Part):
    name = "shifted"

    def train(self, local, proceed):
        local.plan.offset = local.class_counts()
        return proceed()


class PlainMean(Reducer):
    def __init__(self, forgotten):
        self.deltas, self.forgotten = {}, forgotten

    def add(self, contribution):
        self.deltas[contribution.client] = contribution.delta

    def result(self):
        deltas = [self.deltas[client] for client in sorted(self.deltas)]
        names = [name for name in deltas[0] if not name.endswith(self.forgotten)]
        return Reduction({name: np.mean([one[name] for one in deltas], 0) for name in names})


class Even(Part):
    name, slots, forgotten = "even", frozenset({Slot.WEIGHTS, Slot.COMBINE}), ()

    def make_reducer(self, scratch):
        return PlainMean(self.forgotten)


class Forgetful(Even):
    name, forgotten = "forgetful", "running_var"


class Clipped(Part):
    name = "clipped"

    def change_contribution(self, contribution, local):
        delta = contribution.delta
        clipped = {name: delta[name].clip(-1e-4, 1e-4) for name in delta.trainable}
        return replace(contribution, delta=delta.changed(clipped))


class Broken(Part):
    name = "broken"

    def train(self, local, proceed):
        local.plan.terms.append(lambda batch: batch.logit.sum())
        return proceed()


class Remembering(Part):
    name, keeps_state = "remembering", True

    def change_contribution(self, contribution, local):
        local.private["rounds"] = np.asarray(local.private.get("rounds", 0) + 1)
        return contribution


class Reweighted(Part):
    name = "reweighted"

    def change_contribution(self, contribution, local):
        return replace(contribution, weight=1.0)


class Flattened(Even):
    name = "flattened"

    def make_reducer(self, scratch):
        return CoordinateWise(np.median, scratch)


class Misnamed(Part):
    name = "misnamed"

    def train(self, local, proceed):
        anchors = dict(local.model.backbone.named_parameters())
        local.plan.corrections.append(GradientTerm(torch.sub, anchors))
        return proceed()


class Replacing(Part):
    name = "replacing"

    def train(self, local, proceed):
        local.plan.corrections = []
        return proceed()


class OldStyle(Part):
    """It changes nothing, in ways that 0.2 allowed."""

    name = "old-style"

    def transform(self, images):
        return images

    def train(self, local, proceed):
        earlier = list(local.plan.corrections)
        local.plan.corrections = [lambda: [correct() for correct in earlier]]
        trained = proceed()
        return Trained(trained.loss, trained.steps, trained.momentum)


class Thawing(Part):
    name = "thawing"

    def train(self, local, proceed):
        local.model.requires_grad_(True)
        return proceed()


def half_frozen(num_classes, in_channels):
    model = mlp(num_classes, in_channels)
    model[1].requires_grad_(False)
    return model


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    kinds = [one for one in globals().values() if isinstance(one, type) and issubclass(one, Part)]
    install(monkeypatch, *(kind for kind in kinds if kind is not Part))


@pytest.mark.parametrize(
    ("method", "what"),
    [
        ("focal+smooth", "the loss"),
        ("smooth+focal", "the loss"),
        ("fedlc+shifted", "the logits'"),
        ("fedprox+replacing", "the gradient's"),
    ],
)
def test_a_method_that_would_drop_anothers_choice_is_refused(tmp_path, method, what):
    first, second = method.split("+")
    with pytest.raises(RunError, match=f"'{first}' and '{second}' cannot be .* both set {what}"):
        quick_run(tmp_path, {"method": method})


def test_declared_losses_are_refused_before_the_run(tmp_path):
    with pytest.raises(InputError, match="both set the loss"):
        quick_run(tmp_path, {"method": "declared+fedetf", "fedetf.loss": "dr"})


def test_losses_that_build_on_each_other_compose(tmp_path):
    changes = {"heterofl.masked-loss": True, "heterofl.clip": 0.0, "partition.alpha": 0.05}
    methods = ["focal", "squared", "smooth", "smooth+squared", "heterofl", "heterofl+smooth"]
    for method in methods:
        quick_run(tmp_path / method, changes | {"method": method, "rounds": 1})
    unmasked = changes | {"heterofl.masked-loss": False, "method": "heterofl+smooth", "rounds": 1}
    quick_run(tmp_path / "unmasked", unmasked)
    assert_same(weights(tmp_path / "focal"), weights(tmp_path / "squared"))
    bodies = {weights(tmp_path / m)["backbone.1.weight"].tobytes() for m in [*methods, "unmasked"]}
    assert len(bodies) == len(methods)


def test_an_outside_reducer_gets_statistics_and_counters_too(tmp_path):
    changes = ONE_ROUND | {"partition.scheme": "iid"}  # equal sizes, so both are the same mean
    for method in ("even", "fedavg"):
        quick_run(tmp_path / method, changes | {"method": method})
    assert_close(weights(tmp_path / "even"), weights(tmp_path / "fedavg"))
    with pytest.raises(RunError, match=r"PlainMean must return every array.*running_var"):
        quick_run(tmp_path / "forgetful", changes | {"method": "forgetful"})


def test_a_transform_changes_the_delta_before_it_leaves_the_client(tmp_path):
    quick_run(tmp_path, ONE_ROUND | {"method": "clipped"})
    start, end = tiny_model("convnet", classes=10).arrays(), checkpoint(tmp_path).model
    moved = {name: np.abs(end[name] - start[name]).max() for name in start}
    assert moved["head.weight"] == pytest.approx(1e-4, rel=0.01)
    assert moved["backbone.norm1.running_var"] > 0.01


def test_an_error_in_a_client_half_shows_its_traceback(tmp_path):
    with pytest.raises(RunError) as failure:
        quick_run(tmp_path, {"method": "fedprox+broken"})
    first = Broken.train.__code__.co_firstlineno
    assert "AttributeError: 'Batch' object has no attribute 'logit'" in str(failure.value)
    for line, name in ((first + 2, "train"), (first + 1, "<lambda>")):
        assert f'File "{__file__}", line {line}, in {name}' in str(failure.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "reweighted"}, "'reweighted' changes a contribution's weight"),
        ({"method": "flattened"}, "must reduce axis 0 alone"),
        ({"method": "misnamed"}, "names '1.bias', which is no parameter"),
        ({"method": "thawing", "model.tune": "head"}, "A method trains the backbone"),
    ],
)
def test_what_would_have_no_effect_or_a_wrong_one_is_refused(tmp_path, changes, message):
    with pytest.raises(RunError, match=message):
        quick_run(tmp_path, changes)


def test_state_that_is_written_beside_the_contribution_is_kept(tmp_path):
    quick_run(tmp_path, {"method": "remembering"})
    assert private_state(tmp_path, "client-0")["remembering/rounds"] == 3


@pytest.mark.parametrize("ours", ["scaffold", "fedprox"])
def test_a_method_of_0_2_may_wrap_corrections_and_rebuild_the_result(tmp_path, ours):
    for method in (ours, f"{ours}+old-style"):
        quick_run(tmp_path / method, {"method": method})
    assert_same(weights(tmp_path / ours), weights(tmp_path / method))


def test_a_method_may_train_what_a_factory_froze(tmp_path):
    for method, model in (("fedavg", "helpers:mlp"), ("thawing", f"{__name__}:half_frozen")):
        quick_run(tmp_path / method, {"method": method, "model.name": model})
    assert_same(weights(tmp_path / "thawing"), weights(tmp_path / "fedavg"))
