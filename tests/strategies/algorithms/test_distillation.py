"""FedFD, FedDF, FedMD, and their proxy data."""

from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    assert_close,
    assert_same,
    checkpoint,
    contribution,
    federation_info,
    interrupted,
    metrics,
    only,
    part,
    quick_run,
    tiny_model,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.linalg import expm
from scipy.special import rel_entr, softmax
from torch.nn import functional as F

from fedmeadow import api
from fedmeadow.client.app import app as client_app
from fedmeadow.common.federation.proxy import load_proxy
from fedmeadow.common.models.build import build_model
from fedmeadow.common.protocol import wire
from fedmeadow.server import connect
from fedmeadow.server.grids.inline import InlineGrid
from fedmeadow.strategies import FedFD
from fedmeadow.strategies.aggregation.aggregator import Aggregation
from fedmeadow.strategies.algorithms.fedfd import rotate
from fedmeadow.strategies.components.distillation import Outputs, soft_divergence
from fedmeadow.strategies.components.generator import (
    STUDENT_STEPS,
    ProxyGenerator,
    hardness,
    sameness,
)
from fedmeadow.strategies.composed import ComposedStrategy

CPU = torch.device("cpu")


def write_images(folder, count, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(
        np.random.default_rng(seed).integers(256, size=(count, 9, 9, 3))
    ):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return folder


@pytest.fixture
def settings(tmp_path):
    return {
        "method": "heterofl+fedfd",
        "model.name": "convnet",
        "model.widths": [1, 0.5],
        "data.limit": 120,
        "evaluate.every": 0,
        "distill.proxy": write_images(tmp_path / "proxy", 17),
    }


def server(settings, *names, **options):
    model = tiny_model("convnet")
    parts = ComposedStrategy([part(n, **options if n == "fedfd" else {}) for n in names]).parts
    for one in parts:
        one.meet(federation_info(settings, model.spec))
    return parts, model.arrays()


def distil(parts, model, number=1):
    """Three clients return their slices with noise. Returns the new model and their models."""
    policy, rng = parts[0], np.random.default_rng(0)
    sub_models = {
        name: policy.sub_model(spec, number) for name, spec in policy.federation.assigned.items()
    }
    teachers = []
    with closing(Aggregation(parts, model, number, 3, sub_models=sub_models)) as aggregation:
        for name, sub_model in sub_models.items():
            reply = {
                k: np.asarray(a + rng.normal(0, 0.05, a.shape), a.dtype)
                for k, a in sub_model.cut(model).items()
            }
            aggregation.add(contribution(name, reply, sub_model.cut(model)))
            teachers.append(build_model(sub_model.spec).adopt(reply))
        distilled, logs = aggregation.result()
    return distilled, teachers, logs


def test_the_worked_rotation():
    turned = rotate(torch.eye(2), torch.tensor([[0, 0.5], [0, 0]]))
    np.testing.assert_allclose(turned, [[0.87758, 0.47943], [-0.47943, 0.87758]], atol=1e-5)


@given(st.integers(2, 40), st.sampled_from([0, 1e-3, 0.1, 1, 5]))
def test_the_rotation_is_the_matrix_exponential_and_orthogonal(size, spread):
    free = spread * torch.randn(size, size, generator=torch.Generator().manual_seed(size))
    turned = rotate(torch.eye(size), free)
    np.testing.assert_allclose(turned, expm((free - free.T).double().numpy()), atol=1e-4)
    np.testing.assert_allclose(turned.T @ turned, np.eye(size), atol=1e-4)


@given(st.floats(0.25, 4))
def test_the_divergence_is_scipys(temperature):
    first, second = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    p, q = (softmax(x.numpy() / temperature, axis=1) for x in (first, second))
    expected = temperature**2 * rel_entr(p, q).sum(1).mean()
    assert float(soft_divergence(first, second, temperature)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("widths", [[1, 0.5], [0.5]])  # FedRolex's model may be wider than any
def test_without_rotation_the_projection_selects_the_groups_window(settings, widths):
    (policy, fedfd), _ = server(settings | {"model.widths": widths}, "fedrolex", "fedfd")
    student, narrow = (
        policy.sub_model(policy.variants[0], 1),
        policy.sub_model(policy.variants[1], 100),
    )
    fedfd.state["projection/convnet/group"] = np.zeros((128, 128), np.float32)
    term, features = fedfd.term(student, {"group": narrow}, CPU), torch.rand(4, 128)
    window = [(99 + i) % 128 for i in range(64)]
    assert term.loss(Outputs(features, None), {"group": features[:, window]}) == 0
    assert term.loss(Outputs(features, None), {"group": features[:, :64]}) > 0


def test_groups_count_by_their_size_and_projections_learn_at_their_own_rate(settings):
    settings |= {"distill.batch-size": 64}  # one step
    (policy, fedfd), _ = server(settings, "heterofl", "fedfd")
    groups = {spec.label: policy.sub_model(spec, 1) for spec in policy.variants}
    fedfd.state = {f"projection/convnet/{name}": np.zeros((128, 128), "f") for name in groups}
    features, targets = torch.rand(4, 128), [torch.rand(4, 128), torch.rand(4, 64)]
    term = fedfd.term(groups["convnet@1.0"], groups, CPU)
    wide, narrow = (soft_divergence(t, features[:, : t.shape[1]], 1).item() for t in targets)
    loss = term.loss(Outputs(features, None), dict(zip(groups, targets, strict=True)))
    assert loss.item() == pytest.approx(50 * (0.8 * wide + 0.2 * narrow), rel=1e-4)

    moved = []
    for rate in (1.0, 10.0):
        parts, model = server(settings, "heterofl", "fedfd", **{"projection-rate": rate})
        parts[1].state = dict(fedfd.state)
        distil(parts, model)
        moved.append(parts[1].state["projection/convnet/convnet@1.0"])
    np.testing.assert_allclose(moved[1], 10 * moved[0], rtol=1e-4, atol=1e-9)
    assert moved[0].any()


def test_a_narrow_student_adds_its_own_gradient_to_the_channels_that_it_holds(settings):
    settings |= {"distill.lr": 0.1, "distill.shift": 0, "distill.batch-size": 64}
    (policy,), model = server(settings, "heterofl")
    aggregate, teachers, _ = distil([policy], model)
    widest, both = (
        distil(server(settings | {"distill.widths": widths}, "heterofl", "feddf")[0], model)[0]
        for widths in ("widest", "all")
    )
    half = policy.sub_model(policy.variants[1], 1)
    student = build_model(half.spec).adopt(half.cut(aggregate)).train()
    images = torch.tensor(load_proxy(str(settings["distill.proxy"]), student.spec).inputs)
    target = torch.stack([teacher.train()(images) for teacher in teachers]).mean(0).detach()
    F.kl_div(student(images).log_softmax(1), target.softmax(1), reduction="batchmean").backward()
    start = half.cut(widest)
    stepped = {k: start[k] - 0.1 * p.grad.numpy() for k, p in student.named_parameters()}
    assert_close(both, half.fill(widest, stepped))


def test_one_step_of_both_terms_is_the_gradient_of_the_written_loss(settings):
    settings |= {"distill.batch-size": 64, "distill.lr": 0.1}
    settings |= {"distill.widths": "widest", "distill.shift": 0}
    plain, model = server(settings, "heterofl")
    aggregate, teachers, _ = distil(plain, model)
    options = {"weight": 3.0, "size-power": 0.0, "projection-rate": 1.0}
    parts, _ = server(settings, "heterofl", "fedfd", "feddf", **options)
    free = [torch.randn(128, 128).mul(0.02).requires_grad_() for _ in range(2)]
    keys = ["projection/convnet/convnet@1.0", "projection/convnet/convnet@0.5"]
    parts[1].state = {key: a.detach().numpy().copy() for key, a in zip(keys, free, strict=True)}
    distilled, _, logs = distil(parts, model)

    student = tiny_model("convnet").adopt(aggregate).train()
    images = torch.tensor(load_proxy(str(settings["distill.proxy"]), student.spec).inputs)
    with torch.no_grad():
        a, b, c = (teacher.train().features(images) for teacher in teachers)
        logits = sum(teacher(images) for teacher in teachers) / 3

    def divergence(target, scores):
        return F.kl_div(scores.log_softmax(1), target.softmax(1), reduction="batchmean")

    features = student.features(images)
    wide, half = (features @ torch.matrix_exp(matrix - matrix.T) for matrix in free)
    loss = 3 * (divergence((a + c) / 2, wide) + divergence(b, half[:, :64])) / 2
    loss = loss + divergence(logits, student.head(features))
    loss.backward()
    assert logs["fedfd"]["first_loss"] == pytest.approx(loss.item(), rel=1e-4)
    stepped = {k: (p - 0.1 * p.grad).detach().numpy() for k, p in student.named_parameters()}
    assert_close(distilled, aggregate | stepped, atol=1e-5)
    for key, matrix in zip(keys, free, strict=True):
        np.testing.assert_allclose(
            parts[1].state[key], (matrix - 0.1 * matrix.grad).data, atol=1e-6
        )


@pytest.mark.parametrize("options", [{}, {"grouping": False}, {"orthogonal": False}])
def test_fedfd_moves_the_backbone_and_never_the_head(settings, options):
    aggregate, _, _ = distil(*server(settings, "heterofl"))
    parts, model = server(settings, "heterofl", "fedfd", **options)
    distilled, _, _ = distil(parts, model)
    assert_same(only("head.", distilled), only("head.", aggregate))
    assert not np.array_equal(*(m["backbone.conv1.weight"] for m in (distilled, aggregate)))
    for student in ("convnet", "convnet@0.5"):
        groups = 3 if "grouping" in options else 2
        assert len(only(f"projection/{student}/", parts[1].state)) == groups


def test_a_loss_that_is_not_finite_restores_the_aggregate_and_the_projections(settings):
    aggregate, _, _ = distil(*server(settings, "heterofl"))
    parts, model = server(settings | {"distill.lr": 1e38}, "heterofl", "fedfd")
    distilled, _, logs = distil(parts, model)
    assert_same(distilled, aggregate)
    assert (parts[1].state, logs) == ({}, {"fedfd": {"undone": 1}})


def test_a_run_outlives_a_distillation_that_diverges(tmp_path, settings):
    quick_run(tmp_path / "run", settings | {"distill.lr": 1e38, "rounds": 1})
    assert metrics(tmp_path / "run")[0]["fedfd"] == {"undone": 1}


def test_no_steps_is_heterofl_and_clients_send_nothing_extra(tmp_path, settings):
    runs = {"plain": {"method": "heterofl"}, "idle": {"distill.epochs": 0}, "fedfd": {}}
    for name, changes in runs.items():
        summary = quick_run(tmp_path / name, settings | changes)
    assert_same(weights(tmp_path / "idle"), weights(tmp_path / "plain"))
    traffic = [[(m["bytes_up"], m["bytes_down"]) for m in metrics(tmp_path / n)] for n in runs]
    assert traffic[0] == traffic[1] == traffic[2]
    assert 0 < summary["alternatives"]["before-last-distillation"] < 1


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "fedrolex+fedfd+feddf+ccvr", "train.fraction": 0.5},
        {"method": "fedfd", "distill.proxy": "generator"},
        {"method": "fedfd+feddf", "model.name": ["convnet", "cnn"], "data.image-size": 16},
    ],
)
@pytest.mark.sampled
def test_it_resumes_with_its_projections(tmp_path, settings, changes):
    changes = settings | changes
    unbroken = quick_run(tmp_path / "unbroken", changes)
    assert quick_run(interrupted(tmp_path / "cut", changes, 2), changes, resume=True) == unbroken
    state = checkpoint(tmp_path / "cut").methods
    assert_same(state, checkpoint(tmp_path / "unbroken").methods)
    widest = [key for key in only("fedfd/projection/", state) if "@" not in key.split("/")[2]]
    assert len(widest) == (8 if len(changes["model.name"]) == 2 else 2)
    assert all(model["accuracy"] is not None for model in unbroken["models"])


def test_a_changed_proxy_is_refused_on_resuming(tmp_path, settings):
    interrupted(tmp_path / "run", settings, 2)
    write_images(settings["distill.proxy"], 17, seed=1)
    with pytest.raises(api.InputError, match="proxy has changed"):
        quick_run(tmp_path / "run", settings, resume=True)


def test_the_strategy_gives_what_the_run_gives(tmp_path, settings):
    quick_run(tmp_path / "run", settings)
    clients = connect(InlineGrid(client_app), None, QUICK | settings, state_folder=tmp_path / "s")
    result = FedFD().start(clients, clients.initial_arrays(), num_rounds=3)
    assert_same(wire.from_record(result.arrays), weights(tmp_path / "run"))


def test_the_generator_descends_the_written_loss():
    spec, counts = tiny_model().spec, np.array([[3, 0, 1], [1, 2, 1]])
    student, *teachers = (torch.nn.Linear(64, 3) for _ in range(3))
    ours, twin = (ProxyGenerator(spec, counts, {}, 0, CPU) for _ in range(2))
    flat = [lambda x, m=m: m(x.flatten(1)) for m in (student, *teachers)]
    assert ours.advance(flat[0], flat[1:], 6).shape == (6, 1, 8, 8)

    labels = torch.multinomial(torch.tensor([4.0, 2, 2]), 6, True, generator=twin._draws)
    noise = torch.randn(6, 100, generator=twin._draws)
    images, sub_models = (
        twin._network(noise, labels),
        torch.tensor(counts / counts.sum(0))[:, labels],
    )
    apart = (images[:, None] - images).abs().mean((2, 3, 4))
    loss = torch.exp(-(apart * (noise[:, None] - noise).square().mean(2)).mean())
    torch.testing.assert_close(sameness(images, noise), loss)
    for teacher, sub_model in zip(flat[1:], sub_models, strict=True):
        loss = loss + hardness(teacher(images), flat[0](images), labels, sub_model)
    loss.backward()
    torch.testing.assert_close(*(g._network.from_noise.weight.grad for g in (ours, twin)))


def test_fedmd_sends_logits_and_no_weights(tmp_path, settings):
    changes = {"method": "fedmd", "model.name": ["convnet", "cnn"], "data.image-size": 16}
    summary = quick_run(tmp_path / "fedmd", settings | changes)
    first, second, _ = metrics(tmp_path / "fedmd")
    logits, images, header = 17 * 10 * 4, 17 * 16 * 16, 128
    assert 0 < first["bytes_up"] / 4 - (logits + header) < 1000
    assert 0 < second["bytes_down"] / 4 - (2 * images + logits + 3 * header) < 5000
    assert summary["accuracy"] is None
    own = [api.load_model(tmp_path / "fedmd" / "clients" / f"client-{n}").spec for n in range(4)]
    assert [spec.label for spec in own] == ["convnet@1.0", "cnn@1.0", "convnet@0.5", "cnn@0.5"]


def test_fedmds_consensus_draws_the_clients_together(tmp_path, settings):
    def disagreement(method):
        changes = {"model.name": "helpers:mlp", "model.widths": [1], "train.batch-size": 4}
        quick_run(
            tmp_path / method, settings | changes | {"method": method, "personal.mask": False}
        )
        folders = sorted((tmp_path / method / "clients").iterdir())
        models = [api.load_model(folder, factory="helpers:mlp") for folder in folders]
        images = torch.tensor(load_proxy(str(settings["distill.proxy"]), models[0].spec).inputs)
        return torch.stack([model(images) for model in models]).std(0).mean()

    assert disagreement("fedmd") < disagreement("local")


def test_a_proxy_is_any_folder_of_images_but_its_test_split(tmp_path):
    for name, count in (("train/a", 2), (".", 3), ("Test/a", 4)):
        write_images(tmp_path / name, count)
    assert load_proxy(str(tmp_path), tiny_model().spec).inputs.shape == (5, 8, 8, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"distill.proxy": ""}, "'fedfd' needs proxy images"),
        ({"distill.proxy": "nowhere"}, "distill.proxy: .*nowhere does not exist"),
        ({"distill.proxy": "digits"}, "must not see the clients' examples"),
        ({"distill.proxy": "generator", "method": "fedmd"}, "'fedmd' needs proxy images"),
        ({"method": "fedmd+fedfd"}, "needs the clients' models"),
        ({"method": "fedrep+fedfd", "distill.proxy": "generator"}, "needs proxy images"),
        ({"model.widths": [1, 0.001]}, "has one feature"),
    ],
)
def test_bad_settings_are_refused_before_training(tmp_path, settings, changes, message):
    with pytest.raises(api.InputError, match=message):
        quick_run(tmp_path / "run", settings | changes)
    assert not (tmp_path / "run" / "config.toml").exists()


def test_a_model_without_normalisation_moves_no_further_than_its_clip_allows(tmp_path):
    changes = {"method": "fedfd", "rounds": 1, "fedfd.weight": 1e6, "train.epochs": 5}
    quick_run(tmp_path / "plain", changes | {"distill.epochs": 0})
    quick_run(tmp_path / "distilled", changes)
    plain, distilled = (weights(tmp_path / name) for name in ("plain", "distilled"))
    moved = np.sqrt(sum(np.square(distilled[name] - plain[name]).sum() for name in plain))
    assert 0 < moved <= STUDENT_STEPS * 0.01 * 3 + 1e-5
