"""HeteroFL and FedRolex: slicing, aggregation, the scaler, BatchNorm, and what a run releases."""

from contextlib import closing
from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    assert_same,
    checkpoint,
    contribution,
    federation_info,
    interrupted,
    metrics,
    part,
    plain_plan,
    quick_run,
    random_examples,
    tiny_model,
    train_with,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fedmeadow import api
from fedmeadow.common.arrays import Layout, Role
from fedmeadow.common.models.build import build_model, kept_channels
from fedmeadow.common.models.modes import batch_norms, scaled
from fedmeadow.strategies.aggregation.aggregator import Aggregation
from fedmeadow.strategies.components.static_norm import norm_sums, with_pooled_statistics
from fedmeadow.strategies.contract.sub_model import SubModel, window
from fedmeadow.strategies.contract.views import Local
from fedmeadow.strategies.registry import make_parts

WIDTHS = {"model.name": "convnet", "model.widths": [1, 0.25], "method": "heterofl"}


def assigned(method="heterofl", architecture="convnet", widths=(1, 0.5, 0.25), **options):
    """The part, and the global model, for the clients a, b and c."""
    model, policy = tiny_model(architecture, size=20), part(method, **options)
    changes = {"model.name": architecture, "model.widths": list(widths), "data.image-size": 20}
    policy.meet(federation_info(changes | {"method": method}, model.spec))
    return policy, policy.begin(model.arrays())


def one_round(policy, model, moves, number=1, sent=None, others=()):
    """Each client adds its number to every float of its slice."""
    sub_models = {
        name: policy.sub_model(policy.federation.assigned[name], number) for name in moves
    }
    with closing(
        Aggregation([policy, *others], model, number, 3, sub_models=sub_models)
    ) as aggregation:
        for samples, (name, move) in enumerate(moves.items(), start=1):
            piece = sub_models[name].cut(model)
            reply = {k: np.asarray(a + move * (a.dtype.kind == "f")) for k, a in piece.items()}
            own = (sent or {}).get(name)
            aggregation.add(contribution(name, reply, piece, samples, {"train_loss": 1.0}, own))
        return aggregation.result()[0]


def test_channels_are_counted_in_exact_fractions():
    assert [kept_channels(100, 0.07), kept_channels(10, 0.7), kept_channels(32, 0.4)] == [7, 7, 13]


@pytest.mark.parametrize(("width", "published"), [(1, 11_172_170), (1 / 16, 44_510)])
def test_resnet18_has_the_published_size_plus_its_shortcuts_norms(width, published):
    spec = tiny_model("convnet", 32, 10, 3).spec.variant("resnet18", width)
    shortcuts = 2 * (128 + 256 + 512) * width  # a pre-activation ResNet has none there
    assert sum(p.numel() for p in build_model(spec).parameters()) == published + shortcuts


@pytest.mark.parametrize("architecture", ["cnn", "convnet", "resnet10"])
@pytest.mark.parametrize("start", [0, 27, 500])
def test_a_slice_computes_what_the_whole_does_with_the_other_channels_silenced(architecture, start):
    whole, images = tiny_model(architecture, size=20), random_examples(4, size=20).inputs
    spec = whole.spec.variant(width=0.4)
    piece = build_model(spec).adopt(
        SubModel(spec, window(whole.spec, spec, start)).cut(whole.arrays())
    )

    def silence(_layer, _input, output):
        count = output.shape[1]
        kept = torch.zeros(count)
        kept[[(start + i) % count for i in range(kept_channels(count, 0.4))]] = 1
        return output * kept.view(-1, *[1] * (output.ndim - 2))

    for layer in whole.backbone.modules():
        if hasattr(layer, "weight"):
            layer.register_forward_hook(silence)
    torch.testing.assert_close(piece.eval()(images), whole.eval()(images))


@pytest.mark.parametrize("method", ["heterofl", "fedrolex"])
def test_slicing_and_aggregating_without_training_changes_nothing(method):
    policy, model = assigned(method)
    assert_same(one_round(policy, model, dict.fromkeys("abc", 0), number=30), model)


@pytest.mark.parametrize("others", [[], [part("fedpw", aw=False)]], ids=["summed", "spilled"])
def test_each_coordinate_is_the_mean_over_its_holders(others):
    policy, model = assigned()
    moved = one_round(policy, model, {"b": 1, "c": 1}, others=others)
    for name in ("backbone.norm3.bias", "backbone.norm3.running_mean"):
        np.testing.assert_allclose(moved[name][:64], 1, atol=1e-6)
        assert moved[name][64:].tobytes() == model[name][64:].tobytes()


@given(st.permutations([("a", 1), ("b", 2), ("c", 6)]))
def test_the_mean_is_unweighted_in_any_order(moves):
    bias = one_round(*assigned(), dict(moves))["backbone.norm3.bias"]
    np.testing.assert_allclose(bias, [3] * 32 + [1.5] * 32 + [1] * 64, atol=1e-6)


def test_at_full_width_it_is_the_plain_mean():
    policy, model = assigned(widths=[1])
    moved = one_round(policy, model, {"a": 1, "b": 2, "c": 6})
    for name in Layout.guess(model).select(model, Role.TRAINABLE):
        np.testing.assert_allclose(moved[name], model[name] + 3, atol=1e-6)


def test_a_reply_of_the_wrong_width_is_refused():
    policy, model = assigned()
    sub_models = {"c": policy.sub_model(policy.federation.assigned["c"], 1)}
    with pytest.raises(ValueError, match="has shape"):
        Aggregation([policy], model, sub_models=sub_models).add(contribution("c", model, model))


def test_fedrolex_starts_as_heterofl_and_holds_every_channel_equally_often():
    (rolling, model), (static, _) = assigned("fedrolex"), assigned()
    spec = rolling.federation.assigned["c"]
    assert_same(rolling.sub_model(spec, 1).cut(model), static.sub_model(spec, 1).cut(model))
    held = np.concatenate([rolling.sub_model(spec, number).features for number in range(1, 129)])
    assert np.bincount(held).tolist() == [32] * 128
    assert rolling.sub_model(spec, 2).features.tolist() == list(range(1, 33))


def test_the_masked_loss_zeroes_absent_logits_and_leaves_their_rows_to_others():
    model, examples = tiny_model(), random_examples(9, classes=2)
    expected = F.cross_entropy(model(examples.inputs) * torch.tensor([1, 1, 0]), examples.labels)
    local, trained = train_with(part("heterofl", masked_loss=True), model, examples)
    torch.testing.assert_close(trained.loss, expected.detach())
    assert local.sent["held"].tolist() == [1, 1, 0]

    policy, whole = assigned(masked_loss=True)
    sent = {k: {"heterofl/held": np.array(v)} for k, v in (("a", [1, 1, 0]), ("b", [0, 1, 0]))}
    moved = one_round(policy, whole, {"a": 1, "b": 3}, sent=sent)
    np.testing.assert_allclose(moved["head.bias"] - whole["head.bias"], [1, 2, 0], atol=1e-6)


def test_a_narrow_model_is_released_as_the_scaler_trained_it():
    policy, model = assigned(architecture="cnn")
    spec, images = policy.federation.assigned["c"], random_examples(4, size=20).inputs
    piece = build_model(spec).adopt(policy.sub_model(spec, 1).cut(model))
    with scaled(piece, 4):
        in_training = piece(images)
    assert not torch.allclose(piece(images), in_training)
    torch.testing.assert_close(piece.adopt(policy.extract(model, spec, None))(images), in_training)


def test_a_scaler_before_batchnorm_would_change_no_gradient():
    def gradient(scale):
        model, examples = tiny_model("convnet"), random_examples(16)
        for number in (1, 2, 3):
            layer = model.backbone.get_submodule(f"conv{number}")
            layer.register_forward_hook(lambda _layer, _input, output: output * scale)
        F.cross_entropy(model(examples.inputs), examples.labels).backward()
        return model.backbone.conv1.weight.grad

    torch.testing.assert_close(gradient(4), gradient(1), atol=1e-3, rtol=0)


def test_statistics_from_clients_sums_are_those_of_all_their_inputs():
    model, examples = tiny_model("convnet"), random_examples(60)
    start, seen = model.arrays(), {name: [] for name in batch_norms(model)}
    for name, norm in batch_norms(model).items():
        norm.register_forward_pre_hook(lambda _norm, x, name=name: seen[name].append(x[0]))

    class Clients:
        def total(self, question, arrays, expected, given, secure=False):
            hands = (examples[:7], examples[7:59], examples[59:])  # the last has no batch
            sums = [norm_sums(Local(model, hand, plain_plan(batch_size=10), 3)) for hand in hands]
            return {name: sum(one[name] for one in sums) for name in expected}

    pooled = with_pooled_statistics(start, Clients())
    for name, batches in seen.items():
        variance, mean = torch.var_mean(torch.cat(batches), dim=(0, 2, 3))
        assert sum(map(len, batches)) == 59
        assert_close(
            {"mean": pooled[f"{name}.running_mean"], "var": pooled[f"{name}.running_var"]},
            {"mean": mean.numpy(), "var": variance.numpy()},
            atol=1e-5,
        )


def test_half_the_width_is_a_quarter_of_the_bytes(tmp_path):
    for width in (1, 0.5):
        changes = {"model.widths": [width], "rounds": 1, "data.limit": 40}
        quick_run(tmp_path / str(width), WIDTHS | changes)
    [full], [half] = metrics(tmp_path / "1"), metrics(tmp_path / "0.5")
    for key in ("bytes_up", "bytes_down"):
        assert 0.24 < half[key] / full[key] < 0.28


@pytest.mark.parametrize("method", ["heterofl", "fedrolex", "heterofl+fedpw+ccvr"])
@pytest.mark.sampled
def test_every_width_is_released_with_its_own_statistics_and_score(tmp_path, method):
    changes = {"method": method, "rounds": 8, "train.fraction": 0.5, "evaluate.every": 0}
    summary = quick_run(tmp_path, WIDTHS | changes | {"train.lr": 0.1, "partition.alpha": 9})
    wide, narrow = summary["models"]
    assert (wide["file"], wide["accuracy"]) == ("model.safetensors", summary["accuracy"])
    assert min(wide["accuracy"], narrow["accuracy"]) > 0.3
    small = api.load_model(tmp_path / narrow["file"])
    assert small.spec.width == narrow["width"] == 0.25
    assert small(random_examples(2).inputs).shape == (2, 10)
    means = [m["backbone.norm3.running_mean"][:32] for m in (small.arrays(), weights(tmp_path))]
    assert not np.allclose(*means)


def test_evaluating_does_not_change_training(tmp_path):
    for every in (0, 1):
        changes = {"evaluate.every": every, "evaluate.last": 2, "data.limit": 100}
        quick_run(tmp_path / str(every), WIDTHS | changes)
    assert_same(checkpoint(tmp_path / "0").model, checkpoint(tmp_path / "1").model)
    assert ["accuracy" in line for line in metrics(tmp_path / "0")] == [False, True, True]


def test_a_client_never_runs_a_model_above_its_limit(tmp_path):
    changes = {"model.limits": [0.3, 1, 1, 1], "method": "heterofl+lda+prior", "data.limit": 200}
    summary = quick_run(tmp_path, WIDTHS | changes)
    assert [
        note for note in summary["notes"] if "3 of 4 clients will run convnet at width 1" in note
    ]
    assert not any("wider" in note for note in summary["notes"])
    personal = [api.load_model(tmp_path / "clients" / f"client-{n}").spec.width for n in (0, 1)]
    assert personal == [0.25, 1]


def test_heterofl_releases_no_channel_that_nobody_trained(tmp_path):
    summary = quick_run(tmp_path, WIDTHS | {"model.widths": [0.5, 0.25], "data.limit": 100})
    assert [model["width"] for model in summary["models"]] == [0.5, 0.25]
    assert api.load_model(tmp_path).spec.width == 0.5


def test_families_are_aggregated_apart_and_resume(tmp_path):
    changes = {"method": "heterofl", "model.name": ["convnet", "helpers:mlp"], "data.limit": 400}
    summary = quick_run(tmp_path / "whole", changes)
    assert [model["architecture"] for model in summary["models"]] == changes["model.name"]
    assert quick_run(interrupted(tmp_path / "cut", changes, 2), changes, resume=True) == summary
    other = api.load_model(tmp_path / "cut" / summary["models"][1]["file"], factory="helpers:mlp")
    assert other.head.in_features == 24


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "fedavg"}, "Add 'heterofl' or 'fedrolex'"),
        ({"method": "heterofl+fedrolex"}, "both set what each client gets"),
        ({"method": "fedrolex+scaffold"}, "channels change every round"),
        ({"method": "heterofl+fedloge", "model.name": ["convnet", "resnet10"]}, "lists several"),
        ({"model.name": "mobilenetv2"}, "has no sub-models"),
        ({"model.widths": [0]}, "greater than 0"),
        ({"model.widths": []}, "at least 1 item"),
        ({"model.limits": [0.1]}, "client-0 runs no model wider than 0.1"),
    ],
)
def test_bad_settings_are_refused_before_training(tmp_path, changes, message):
    with pytest.raises(api.InputError, match=message):
        quick_run(tmp_path, WIDTHS | changes)
    assert not (tmp_path / "config.toml").exists()


def test_a_method_that_predicts_with_a_slice_gets_that_slices_own_statistics():
    model, examples = tiny_model("convnet"), random_examples(32)
    with torch.no_grad():
        expected = deepcopy(model).train().features(examples.inputs)
    [policy, _], local = make_parts("heterofl+moon", {}), Local(model, examples, plain_plan(), 3)
    seen = policy.train(local, lambda: model.extract(examples.inputs))
    torch.testing.assert_close(seen, expected, atol=0.05, rtol=0.05)
