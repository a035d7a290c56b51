"""FedETF, FedBABU, FedRep, FedRoD, Ditto and CReFF."""

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    assert_same,
    checkpoint,
    descend,
    metrics,
    only,
    part,
    private_state,
    quick_run,
    random_examples,
    tiny_model,
    train_with,
    weights,
)
from safetensors.numpy import load_file
from torch.nn import functional as F

from fedmeadow import api
from fedmeadow.common.arrays import unnest
from fedmeadow.common.models.classifier import to_arrays, to_tensors
from fedmeadow.common.models.heads import as_linear, head_for
from fedmeadow.strategies.algorithms.creff import head_gradient
from fedmeadow.strategies.algorithms.fedetf import dot_regression
from fedmeadow.strategies.contract.views import Round

EXAMPLES = random_examples(12)
START = tiny_model(classes=10).arrays()


def personal(folder, client="client-0"):
    return load_file(folder / "clients" / client / "personal.safetensors")


@pytest.mark.parametrize("loss", ["balanced", "dr"])
def test_fedetf_trains_against_a_constant_simplex(tmp_path, loss):
    changes = {"method": "fedetf", "fedetf.loss": loss, "train.weight-decay": 0.01}
    assert quick_run(tmp_path / "trained", changes | {"rounds": 5})["accuracy"] > 0.5
    quick_run(tmp_path / "start", changes | {"rounds": 0})
    head = unnest("head.", weights(tmp_path / "trained"))
    np.testing.assert_array_equal(head["frame"], weights(tmp_path / "start")["head.frame"])
    gram = head["frame"] @ head["frame"].T
    np.testing.assert_allclose(gram, np.where(np.eye(10), 1, -1 / 9), atol=1e-5)
    assert (head["temperature"] == 1) == (loss == "dr")

    features = 100 * torch.randn(200, 24, generator=torch.Generator().manual_seed(0))
    logits = head_for(head).eval()(features)
    assert logits.abs().max() <= abs(head["temperature"].item()) + 1e-5
    assert torch.equal(logits.argmax(1), head_for(as_linear(head))(features).argmax(1))


def test_fedetf_personalises_the_frame(tmp_path):
    quick_run(tmp_path, {"method": "fedetf"})
    assert (personal(tmp_path)["head.frame"] != weights(tmp_path)["head.frame"]).any()


def test_dot_regression_weighs_classes_equally_and_is_zero_on_target():
    labels = torch.tensor([0, 0, 0, 2])
    assert dot_regression(torch.eye(3)[labels], labels) == 0
    cosines = torch.tensor([[0.0, 9, 9], [1, 9, 9], [1, 9, 9], [9, 9, -1]])
    assert dot_regression(cosines, labels).item() == pytest.approx((4 / 6 * 1 + 4 / 2 * 4) / 4 / 2)


def test_fedbabus_head_is_bit_identical_until_it_is_personalised(tmp_path):
    quick_run(tmp_path, {"method": "fedbabu+fedavgm", "train.weight-decay": 0.1})
    model = weights(tmp_path)
    assert_same(only("head.", model), only("head.", START))
    assert (model["backbone.1.weight"] != START["backbone.1.weight"]).any()
    assert all((personal(tmp_path)[name] != model[name]).any() for name in START)


def test_each_phase_of_fedrep_leaves_the_other_part_unchanged():
    model, expected = tiny_model("convnet"), tiny_model("convnet")
    local, _ = train_with(part("fedrep", head_epochs=3), model, EXAMPLES)
    features, labels = expected.extract(EXAMPLES.inputs), EXAMPLES.labels
    descend(expected.head.parameters(), lambda: F.cross_entropy(expected.head(features), labels))
    expected.train()
    descend(
        expected.backbone.parameters(),
        lambda: F.cross_entropy(expected(EXAMPLES.inputs), labels),
        1,
    )
    assert_close(model.arrays(), expected.arrays(), atol=1e-5)
    assert_same(local.private, unnest("head.", model.arrays()))


def test_fedrep_sends_no_head_and_has_no_global_score_until_a_finish_fits_one(tmp_path):
    summary = quick_run(tmp_path / "alone", {"method": "fedrep"})
    assert (summary["accuracy"], summary["groups"]["few"]) == (None, None)
    assert summary["personal_accuracy"] > 0.7
    backbone_bytes = sum(array.nbytes + 128 for array in only("backbone.", START).values())
    assert 0 < metrics(tmp_path / "alone")[0]["bytes_up"] / 4 - backbone_bytes < 600
    stages = quick_run(tmp_path / "lda", {"method": "fedrep+lda"})["stages"]
    assert stages["trained"] is None
    assert stages["lda"] > 0.7


def test_fedrods_personal_loss_reaches_the_private_head_alone(tmp_path):
    model, own = tiny_model(), torch.nn.Linear(24, 3)
    start = tiny_model()
    local, _ = train_with(part("fedrod"), model, EXAMPLES, private=to_arrays(own.state_dict()))
    features, logits = start.extract(EXAMPLES.inputs), start(EXAMPLES.inputs).detach()
    descend(own.parameters(), lambda: F.cross_entropy(logits + own(features), EXAMPLES.labels), 1)
    assert_close(local.private, to_arrays(own.state_dict()))

    for method in ("fedrod", "balanced-softmax"):
        quick_run(tmp_path / method, {"method": method, "train.clip": 0.5})
    model = weights(tmp_path / "fedrod")
    assert_same(model, weights(tmp_path / "balanced-softmax"))
    residual = private_state(tmp_path / "fedrod", "client-0")["fedrod/weight"]
    assert (personal(tmp_path / "fedrod")["head.weight"] == model["head.weight"] + residual).all()


def test_ditto_leaves_the_global_model_alone_and_without_pull_is_local(tmp_path):
    for method in ("fedavg", "local"):
        quick_run(tmp_path / method, {"method": method})
    for strength in (0, 1):
        quick_run(tmp_path / str(strength), {"method": "ditto", "ditto.strength": strength})
        assert_same(weights(tmp_path / str(strength)), weights(tmp_path / "fedavg"))
    assert_same(personal(tmp_path / "0"), personal(tmp_path / "local"))
    free, pulled = (
        np.linalg.norm(personal(tmp_path / s)["head.weight"] - weights(tmp_path / s)["head.weight"])
        for s in "01"
    )
    assert pulled < free


def test_creffs_gradient_is_autograds_and_only_held_classes_send_one():
    model, head = tiny_model(), torch.nn.Linear(24, 3)
    examples = EXAMPLES[EXAMPLES.labels != 1]
    features = model.extract(examples.inputs)[examples.labels == 2]
    F.cross_entropy(head(features), torch.full((len(features),), 2)).backward()
    local, _ = train_with(part("creff"), model, examples, received=to_arrays(head.state_dict()))
    assert local.sent["held"].tolist() == [1, 0, 1]
    assert not local.sent["weight"][1].any()
    np.testing.assert_allclose(local.sent["weight"][2], head.weight.grad, atol=1e-6)
    np.testing.assert_allclose(local.sent["bias"][2], head.bias.grad, atol=1e-6)


def test_creff_matches_gradients_and_skips_unreported_classes():
    creff = part("creff", features=4, epochs=1, matching_steps=1000)
    model = creff.begin(tiny_model().arrays())
    head, before = to_tensors(creff.payload()), creff.state["features"]
    real = head_gradient(head, tiny_model().extract(EXAMPLES.inputs), 0)
    totals = {"weight": np.zeros((3, 3, 24)), "bias": np.zeros((3, 3)), "held": np.array([1, 0, 0])}
    totals["weight"][0], totals["bias"][0] = real
    creff.refine(model, Round(1, 1, [], totals))
    after = creff.state["features"]
    matched, _ = head_gradient(head, torch.tensor(after[0]), 0)
    assert F.cosine_similarity(matched, real[0]).min() > 0.9
    np.testing.assert_array_equal(after[1:], before[1:])


def test_creff_releases_its_own_head_on_fedavgs_model(tmp_path):
    for method in ("creff", "fedavg"):
        quick_run(tmp_path / method, {"method": method})
    saved = checkpoint(tmp_path / "creff")
    assert_same(saved.model, weights(tmp_path / "fedavg"))
    assert_same(unnest("head.", weights(tmp_path / "creff")), unnest("creff/head.", saved.methods))


def test_personalisation_does_not_inherit_a_spent_schedule(tmp_path):
    changes = {"method": "fedbabu", "train.schedule": "exponential", "train.decay": 1e-3}
    quick_run(tmp_path, changes)
    assert abs(personal(tmp_path)["head.weight"] - weights(tmp_path)["head.weight"]).max() > 0.01


def test_a_model_without_a_trained_head_warns_and_cosines_take_no_prior(tmp_path):
    quick_run(tmp_path / "run", {"method": "fedrep"})
    with pytest.warns(UserWarning, match="no global head"):
        api.load_model(tmp_path / "run", factory="helpers:mlp")
    with pytest.raises(api.InputError, match="cosines"):
        quick_run(tmp_path / "dr", {"method": "fedetf+prior", "fedetf.loss": "dr"})
