from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    assert_close,
    assert_same,
    checkpoint,
    descend,
    metrics,
    only,
    part,
    plain_plan,
    private_state,
    quick_run,
    random_examples,
    tiny_model,
    train_with,
    weights,
)
from torch.nn import functional as F

from fedmeadow import api
from fedmeadow.client.app import app as client_app
from fedmeadow.client.state import PrivateState
from fedmeadow.common.arrays import unnest
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import to_arrays
from fedmeadow.common.models.heads import head_for
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.packing import unpack
from fedmeadow.server import connect
from fedmeadow.server.grids.inline import InlineGrid
from fedmeadow.strategies import CCVR, FedLoGe
from fedmeadow.strategies.algorithms.fedloge import realign_global, realign_local
from fedmeadow.strategies.components.heads.frames import simplex, sparse_frame

FEDLOGE = {"method": "fedloge"}
EXAMPLES = random_examples(12)


def generator():
    return torch.Generator().manual_seed(0)


def random_head(seed, classes=3, width=24):
    rng = np.random.default_rng(seed)
    shapes = {"weight": (classes, width), "bias": (classes,)}
    return {name: 0.1 * rng.normal(size=s).astype(np.float32) for name, s in shapes.items()}


@pytest.mark.parametrize(("classes", "width"), [(2, 2), (10, 10), (10, 512)])
def test_the_simplex_is_equiangular(classes, width):
    frame = simplex(classes, width, generator()).numpy()
    expected = np.where(np.eye(classes), 1, -1 / (classes - 1))
    np.testing.assert_allclose(frame @ frame.T, expected, atol=1e-5)
    np.testing.assert_allclose(frame.sum(0), 0, atol=1e-5)


@pytest.mark.parametrize(
    ("width", "norm"),
    [
        (64, 0.1),
        *(pytest.param(*c, marks=pytest.mark.exhaustive) for c in [(128, 10.0), (512, 2.0)]),
    ],
)
def test_the_sparse_frame_has_its_zeros_norms_and_angles(width, norm):
    frame = sparse_frame(10, width, norm, 0.6, 10_000, generator()).double().numpy()
    norms = np.linalg.norm(frame, axis=1)
    cosines = (frame @ frame.T / np.outer(norms, norms))[np.triu_indices(10, 1)]
    assert (frame == 0).sum() == 6 * width
    np.testing.assert_allclose(norms, norm, rtol=0.02)
    assert np.degrees(np.arccos(cosines)).mean() == pytest.approx(96.379, abs=0.1)


def test_fewer_features_than_classes_warn_and_an_impossible_mask_is_refused():
    model, fedloge = {"head.weight": np.zeros((10, 8))}, part("fedloge", steps=10)
    assert "smallest angle" in fedloge.advise(fedloge.begin(model))[0]
    assert (fedloge.state["frame"] != 0).sum(1).min() >= 2
    with pytest.raises(InputError, match=r"fedloge\.sparsity"):
        part("fedloge", sparsity=0.9).begin(model)


def test_the_three_steps_descend_their_own_losses():
    frame, own = random_head(0)["weight"], random_head(1)
    model, expected, expected_own = tiny_model(), tiny_model(), head_for(own)
    view = {"received": {"frame": frame}, "private": dict(own)}
    local, _ = train_with(part("fedloge"), model, EXAMPLES, plain_plan(epochs=3), **view)
    for _ in range(3):
        h, y = expected.extract(EXAMPLES.inputs), EXAMPLES.labels
        for head in (expected.head, expected_own):
            descend(head.parameters(), lambda head=head, h=h, y=y: F.cross_entropy(head(h), y), 1)
        descend(
            expected.backbone.parameters(),
            lambda y=y: F.cross_entropy(
                expected.features(EXAMPLES.inputs) @ torch.tensor(frame).T, y
            ),
            1,
        )
    assert_close(model.arrays(), expected.arrays())
    assert_close(local.private, to_arrays(expected_own.state_dict()))
    assert local.sent == {}


def test_the_backbone_depends_on_neither_trained_head_even_with_clipping():
    backbones = []
    for seed in (1, 2):
        model = tiny_model()
        model.head = head_for(random_head(seed))
        view = {"received": {"frame": random_head(0)["weight"]}, "private": random_head(seed + 5)}
        train_with(part("fedloge"), model, EXAMPLES, plain_plan(epochs=3, clip=0.01), **view)
        backbones.append(only("backbone.", model.arrays()))
    assert_same(*backbones)


def test_global_realignment_sets_norms_keeps_directions_and_is_idempotent():
    head = random_head(0)
    once = realign_global(head, 1.7)
    np.testing.assert_allclose(np.linalg.norm(once["weight"], axis=1), 1.7, rtol=1e-6)
    cosines = F.cosine_similarity(torch.tensor(once["weight"]), torch.tensor(head["weight"]))
    np.testing.assert_allclose(cosines, 1, rtol=1e-6)
    assert_close(realign_global(once, 1.7), once)
    assert np.isfinite(realign_global(head | {"weight": np.zeros((3, 2))}, 1.7)["weight"]).all()


def test_local_realignment_in_both_forms():
    shared = {"weight": np.array([[1.0, 2.0]]), "bias": np.array([0.5])}
    own = {"weight": np.array([[3.0, -4.0]]), "bias": np.array([2.0])}
    assert_close(realign_local(shared, own, "paper"), {"weight": [[5, 10]], "bias": [0.5]})
    assert_close(realign_local(shared, own, "code"), {"weight": [[8, 6]], "bias": [2.5]})


def test_a_class_that_nobody_holds_is_never_predicted_even_with_negative_features():
    model = tiny_model()
    clients = SimpleNamespace(class_counts=lambda: np.array([5, 0, 9]))
    model.adopt(part("fedloge").finish(model.arrays(), clients))
    assert set(model.classify(1e3 * torch.randn(500, 24)).argmax(1).tolist()) == {0, 2}


def test_the_frame_is_constant_and_no_message_holds_a_private_head(tmp_path, monkeypatch):
    frames, replied, call = set(), [], InlineGrid._call

    def spy(grid, message):
        reply = call(grid, message)
        replied.extend(
            a.data for record in reply.content.array_records.values() for a in record.values()
        )
        if message.metadata.message_type == "train":
            frames.update(
                r["payloads"]["fedloge/frame"].data for r in unpack(message.content).values()
            )
        return reply

    monkeypatch.setattr(InlineGrid, "_call", spy)
    quick_run(tmp_path, FEDLOGE)
    assert (len(frames), bool(replied)) == (1, True)
    for client in checkpoint(tmp_path).accepted:
        for array in private_state(tmp_path, client).values():
            assert not any(array.tobytes()[:40] in reply for reply in replied)


def test_a_private_head_waits_unchanged_through_skipped_rounds(tmp_path, monkeypatch):
    saved, loads, save, load = {}, [], PrivateState.save, PrivateState.load

    def saving(state, version, arrays, *kept):
        saved[state.folder.name] = (version, arrays)
        save(state, version, arrays, *kept)

    def loading(state, version):
        last, arrays = saved.get(state.folder.name, (0, {}))
        loads.append((version, last, load(state, version), arrays))
        return load(state, version)

    monkeypatch.setattr(PrivateState, "save", saving)
    monkeypatch.setattr(PrivateState, "load", loading)
    quick_run(tmp_path, FEDLOGE | {"rounds": 8, "train.fraction": 0.25})
    cohorts = [line["cohort"] for line in metrics(tmp_path)]
    assert any(cohorts[i] != cohorts[i - 1] and cohorts[i] in cohorts[:i] for i in range(1, 8))
    for version, last, loaded, expected in loads:
        assert version == last
        assert_same(loaded, expected)


def test_personal_files_hold_the_realigned_raw_head_whatever_finish_follows(tmp_path):
    summary = quick_run(tmp_path, {"method": "fedloge+ccvr"})
    assert list(summary["stages"]) == ["trained", "fedloge", "ccvr"]
    assert 0 < summary["alternatives"]["sse-c"] <= 1
    raw = unnest("head.", checkpoint(tmp_path).model)
    personal = api.load_model(tmp_path / "clients" / "client-1", factory="helpers:mlp").arrays()
    own = unnest("fedloge/", private_state(tmp_path, "client-1"))
    assert_same(unnest("head.", personal), realign_local(raw, own, "code"))
    assert "power" not in personal


def test_a_client_that_never_trained_is_a_new_client(tmp_path):
    quick_run(tmp_path, FEDLOGE | {"rounds": 1, "train.fraction": 0.25})
    idle = min({f"client-{n}" for n in range(4)} - checkpoint(tmp_path).accepted.keys())
    personal = api.load_model(tmp_path / "clients" / idle, factory="helpers:mlp").arrays()
    assert_same(only("backbone.", personal), only("backbone.", weights(tmp_path)))
    assert (personal["head.weight"] != weights(tmp_path)["head.weight"]).any()


def test_each_piece_can_be_switched_off(tmp_path):
    def run(name, changes):
        quick_run(tmp_path / name, FEDLOGE | changes)
        personal = api.load_model(tmp_path / name / "clients" / "client-0", factory="helpers:mlp")
        return checkpoint(tmp_path / name), weights(tmp_path / name), personal.arrays()

    plain, _, _ = run("sse-c", {"fedloge.sse-c": False})
    quick_run(tmp_path / "fedavg", {"method": "fedavg"})
    assert_same(plain.model, weights(tmp_path / "fedavg"))

    saved, _, _ = run("global-head", {"fedloge.global-head": False})
    np.testing.assert_array_equal(saved.model["head.weight"], saved.methods["fedloge/frame"])

    _, released, personal = run("local-heads", {"fedloge.local-heads": False})
    assert_same(only("head.", personal), only("head.", released))

    saved, released, personal = run("realignment", {"fedloge.ga-fr": False, "fedloge.la-fr": False})
    assert_same(released, saved.model)
    own = private_state(tmp_path / "realignment", "client-0")["fedloge/weight"]
    np.testing.assert_array_equal(personal["head.weight"], released["head.weight"] + own)

    with pytest.raises(InputError, match="no classifier"):
        part("fedloge", sse_c=False, global_head=False)


def test_it_nests_as_a_strategy_in_a_users_serverapp(tmp_path):
    grid = connect(InlineGrid(client_app), None, QUICK, state_folder=tmp_path / "state")
    result = CCVR(FedLoGe(steps=50), samples=100).start(grid, grid.initial_arrays(), 3)
    quick_run(tmp_path / "run", {"method": "fedloge+ccvr"})
    assert_same(wire.from_record(result.arrays), weights(tmp_path / "run"))
    files = [
        root / "client-2/personal.safetensors"
        for root in (tmp_path / "state", tmp_path / "run/clients")
    ]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_its_own_finish_comes_first_and_its_mask_outlasts_ccvr(tmp_path):
    changes = {"data.limit": 12}
    for method in ("fedloge+ccvr", "ccvr+fedloge"):
        quick_run(tmp_path / method, changes | {"method": method})
    model = weights(tmp_path / "fedloge+ccvr")
    assert_same(model, weights(tmp_path / "ccvr+fedloge"))
    assert np.isneginf(model["offset"]).any()


def test_a_refused_classifier_leaves_the_folder_free(tmp_path):
    with pytest.raises(InputError, match="sparsity"):
        quick_run(tmp_path, FEDLOGE | {"fedloge.sparsity": 0.99})
    assert quick_run(tmp_path, FEDLOGE)["status"] == "completed"
