"""Teams of simulated clients, and the features that spare a second forward pass."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    assert_same,
    metrics,
    plain_plan,
    quick_run,
    random_examples,
    tiny_model,
    weights,
)
from torch import nn

from fedmeadow.client.scoring import features
from fedmeadow.client.training import kept_features
from fedmeadow.common.cache_folder import FEATURES_VARIABLE
from fedmeadow.common.tasks.decision import LIKELIEST
from fedmeadow.common.tasks.registry import task_type
from fedmeadow.common.tasks.team_scores import TeamScores
from fedmeadow.common.training.head_alone import past_the_backbone
from fedmeadow.server.grids.simulated import SimulatedGrid
from fedmeadow.strategies.rounds.engine import Engine

MARK = 77  # of the first two pixels of every example, which tell it from a made-up input
PASSED = []  # the bytes of each example that has gone through a backbone
HEAD_ONLY = {"model.tune": "head", "rounds": 5, "evaluate.every": 1}


class Counting(nn.Module):
    def forward(self, images):
        if images.is_cpu and not images.requires_grad:
            pixels = images.flatten(1)
            is_example = (pixels[:, 0] == pixels[:, 1]) & (pixels[:, 2] > pixels[:, 3])
            PASSED.extend(row.numpy().tobytes() for row in pixels[is_example])
        return images


def counted(num_classes, in_channels):
    return nn.Sequential(
        *(Counting(), nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16, num_classes)),
    )


def like_pfl(num_classes, in_channels):
    return nn.Sequential(
        *(nn.Conv2d(1, 2, 3, stride=4), nn.ReLU(), nn.Conv2d(2, 2, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Dropout(0.25), nn.Flatten(), nn.Linear(18, 8), nn.ReLU(), nn.Dropout(0.5)),
        nn.Linear(8, num_classes),
    )


def write_images(file, train, test, size=8):
    rng = np.random.default_rng(0)
    arrays = {}
    for split, count in (("train", train), ("test", test)):
        labels = np.arange(count) % 3
        images = rng.integers(100, size=(count, size, size)) + 50 * labels[:, None, None]
        images[:, 0, :4] = MARK, MARK, 200, 0
        arrays |= {f"x_{split}": images.astype(np.uint8), f"y_{split}": labels}
    np.savez(file, **arrays)
    return str(file)


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    source = write_images(tmp_path_factory.mktemp("marked") / "images.npz", 120, 60)
    return {"data.source": source, "model.name": f"{__name__}:counted", "data.validation": 0.2}


def run_counting(folder, changes):
    """Return how often each example passed, in no order."""
    PASSED.clear()
    quick_run(folder, changes)
    return np.unique(np.array(PASSED), return_counts=True)[1]


@pytest.mark.sampled
@pytest.mark.parametrize(
    "changes",
    [
        {"method": "fedavg+lda", "model.head": "lda", "model.features": "stages"},
        {"method": "fedavg+ccvr", "evaluate.calibrate": True},
        {"method": "fedprox+lda", "partition.clients": 16, "partition.scheme": "iid"},
        {"method": "central"},
        {"method": "ditto", "evaluate.alone": True},
        {"method": "creff"},
        {"method": "fedetf"},
        {"method": "fedloge", "privacy.secure": True},
    ],
)
def test_a_frozen_backbone_sees_each_example_once(tmp_path, marked, changes):
    assert run_counting(tmp_path, marked | HEAD_ONLY | changes).tolist() == [1] * 180


def test_the_final_scores_pass_the_test_set_once(tmp_path, marked):
    times = run_counting(tmp_path, marked | {"method": "fedavg", "rounds": 1})
    assert times.tolist() == [1] * 180  # the training examples pass in their one epoch


def test_kept_features_train_the_head_that_the_inputs_do(tmp_path, marked, monkeypatch):
    changes = marked | HEAD_ONLY | {"method": "fedprox", "rounds": 2}
    quick_run(tmp_path / "kept", changes)
    monkeypatch.setattr(features, "KEPT_BYTES", 2000)
    assert run_counting(tmp_path / "no room", changes).max() > 1
    assert_same(weights(tmp_path / "no room"), weights(tmp_path / "kept"))
    monkeypatch.setattr(kept_features, "KEPT_BYTES", 0)
    quick_run(tmp_path / "inputs", changes)
    assert_close(weights(tmp_path / "inputs"), weights(tmp_path / "kept"), atol=1e-5)


@pytest.mark.parametrize("augment", [False, True])
def test_features_stand_in_only_for_inputs_that_are_not_augmented(augment):
    model = tiny_model().tune("head")
    examples = replace(random_examples(5), features=lambda: torch.zeros(5, 24))
    trained, given = past_the_backbone(model, examples, replace(plain_plan(), augment=augment))
    assert (trained is model, given is examples) == (augment, augment)
    assert trained.head is model.head


@pytest.mark.exhaustive
def test_workers_leave_features_for_each_other(tmp_path, marked, monkeypatch):
    changes = marked | HEAD_ONLY | {"method": "fedavg", "rounds": 2}
    quick_run(tmp_path / "one", changes)
    of = features.FeatureCache.of

    def as_another_worker(cache, *args, **kwargs):
        cache._recent.clear()
        return of(cache, *args, **kwargs)

    monkeypatch.setattr(features.FeatureCache, "of", as_another_worker)
    monkeypatch.setenv(FEATURES_VARIABLE, str(tmp_path / "features"))
    assert run_counting(tmp_path / "many", changes).max() == 1
    assert_same(weights(tmp_path / "many"), weights(tmp_path / "one"))


@pytest.mark.exhaustive
@pytest.mark.processes
def test_teams_and_kept_features_give_on_ray_what_they_give_inline(tmp_path, marked):
    changes = marked | HEAD_ONLY | {"method": "fedavg+lda", "model.name": "convnet", "rounds": 2}
    changes |= {"partition.clients": 16, "partition.scheme": "iid", "train.fraction": 0.5}
    inline = quick_run(tmp_path / "inline", changes)
    on_ray = quick_run(tmp_path / "ray", changes, engine="ray", workers=2)
    assert_same(weights(tmp_path / "ray"), weights(tmp_path / "inline"))
    for key in ("accuracy", "auroc", "clients", "stages", "cost"):
        assert on_ray[key] == inline[key], key


def test_teams_of_any_size_give_the_scores_of_clients_asked_alone(tmp_path, marked, monkeypatch):
    changes = marked | {"method": "fedavg", "rounds": 1, "train.fraction": 0.2}
    changes |= {"partition.clients": 16, "partition.scheme": "iid"}
    found = []
    for count in (0, 1, 3):
        monkeypatch.setattr(
            SimulatedGrid, "teams", lambda _, names, __, n=count: [names[i::n] for i in range(n)]
        )
        summary = quick_run(tmp_path / str(count), changes)
        [line] = metrics(tmp_path / str(count))
        found.append((summary, line["accuracy"]))
    assert found[0] == found[1] == found[2]


@pytest.mark.exhaustive
def test_one_clients_failure_costs_its_team_no_scores(tmp_path, marked, monkeypatch):
    logits = features.Features.logits
    broken = []

    def failing(self, clients, split):
        broken.extend(clients[:1])
        if broken[0] in clients:
            raise RuntimeError("no luck")
        return logits(self, clients, split)

    monkeypatch.setattr(features.Features, "logits", failing)
    changes = marked | {"method": "fedavg", "rounds": 1, "train.fraction": 0.2}
    summary = quick_run(tmp_path, changes | {"partition.clients": 16, "partition.scheme": "iid"})
    assert summary["unscored"] == broken[:1]


@pytest.mark.parametrize("name", ["single-label", "multi-label", "regression"])
@pytest.mark.parametrize("outputs", [2, 37])
def test_a_team_counts_for_each_client_the_bits_that_it_counts_alone(name, outputs):
    task = task_type(name)(list(map(str, range(1 if name == "regression" else outputs))))
    generator = torch.Generator().manual_seed(outputs)
    sizes = [3, 0, 17, 1, 70]
    logits = 3 * torch.randn(sum(sizes), task.outputs, generator=generator)
    noise = torch.randn(logits.shape, generator=generator)
    by_task = {"single-label": noise.argmax(1), "multi-label": (noise > 0).long()}
    targets = by_task.get(name, noise[:, 0])
    domains = torch.randint(2, (sum(sizes),), generator=generator)
    outcomes = task.judge(logits, targets, LIKELIEST)
    team = TeamScores.count(task, outcomes, sizes, domains.numpy(), 2)
    own = zip(logits.split(sizes), targets.split(sizes), domains.split(sizes), strict=True)
    for scores, (its_logits, its_targets, its_domains) in zip(team.by_client(), own, strict=True):
        alone = task.judge(its_logits.clone(), its_targets.clone(), LIKELIEST)
        expected = task.scoring.statistic(alone).to_compact()
        np.testing.assert_array_equal(scores.statistic.to_compact(), expected, strict=True)
        sums = alone.sums_by(its_domains.numpy(), 2) * task.answers_each
        np.testing.assert_array_equal(scores.domain_sums[0], sums)


@pytest.mark.gpu
def test_a_thousand_clients_are_scored_in_a_few_passes(tmp_path, monkeypatch, counting):
    evaluate = Engine.evaluate
    found = []

    def counted_evaluation(*args):
        with counting() as counts:
            found.append((evaluate(*args), counts))
        raise KeyboardInterrupt  # the release of so many would take longer than all the rest

    monkeypatch.setattr(Engine, "evaluate", counted_evaluation)
    changes = {"data.source": write_images(tmp_path / "images.npz", 3000, 10_000, size=32)}
    changes |= {"method": "fedavg", "model.name": f"{__name__}:like_pfl", "data.image-size": 32}
    changes |= {"partition.clients": 1000, "partition.scheme": "iid", "partition.min-samples": 1}
    changes |= {"rounds": 1, "train.fraction": 0.001, "train.device": "cuda"}
    with pytest.raises(KeyboardInterrupt):
        quick_run(tmp_path / "run", changes)
    [(evaluation, counts)] = found
    assert (len(evaluation.by_client), evaluation.counts("test").sum()) == (1000, 10_000)
    assert counts.calls.total() <= 1000, counts.calls
    assert counts.waits.total() <= 20, counts.waits


@pytest.mark.gpu
def test_a_model_too_large_for_a_large_pass_is_scored_in_small_ones(monkeypatch):
    model = tiny_model(device="cuda")
    inputs = random_examples(9, device="cuda").inputs
    expected = model.extract(inputs)

    def refuse_many(_backbone, arguments):
        if len(arguments[0]) > 2:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(model.inputs, "chunk", 2)
    model.backbone.register_forward_pre_hook(refuse_many)
    torch.testing.assert_close(model.extract(inputs).cpu(), expected.cpu(), atol=1e-3, rtol=0)


@pytest.mark.gpu
def test_a_head_trains_on_kept_features_by_recorded_steps(tmp_path, marked, counting):
    changes = marked | HEAD_ONLY | {"method": "fedavg+lda", "rounds": 2, "train.batch-size": 8}
    quick_run(tmp_path / "cpu", changes)
    with counting() as counts:
        quick_run(tmp_path / "card", changes | {"train.device": "cuda", "train.cuda-graphs": True})
    assert counts.replays > counts.captures > 0
    assert (
        counts.calls["convolution"] < 60
    )  # the backbone's, for each client and split, and for probes
    assert_close(weights(tmp_path / "card"), weights(tmp_path / "cpu"), atol=1e-3)
