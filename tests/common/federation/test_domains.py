"""Several sources in one federation, and the fairness scores."""

import numpy as np
import pytest
import torch
from helpers import federation_of, quick_run, write_class_folders
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

from fedmeadow import api
from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.summary import fairness


def test_the_worked_fairness_figures():
    assert fairness([(0.9, 0.1), (0.5, 2.0), (0.9, 0.1), (0.7, 0.1)]) == pytest.approx(
        {"mean": 0.75, "std": 0.19149, "min": 0.5, "max_loss": 2.0}
        | {"gap": 0.4, "gini": 0.11667, "jain": 0.95339},
        abs=1e-5,
    )


@given(st.lists(st.floats(0.01, 1), min_size=11, max_size=20))
def test_gini_and_gap_equal_their_definitions(scores):
    figures, a = fairness([(score, 1.0) for score in scores]), np.sort(scores)
    assert figures["gini"] == pytest.approx(abs(a[:, None] - a).mean() / (2 * a.mean()), abs=1e-12)
    assert figures["gap"] == pytest.approx(a[-2:].mean() - a[:2].mean())


@pytest.mark.parametrize("scores", [[0.4], [0.0, 0.0]])
def test_one_client_and_all_zeros_are_perfectly_even(scores):
    figures = fairness([(score, 1.0) for score in scores])
    assert [figures[key] for key in ("std", "gap", "gini", "jain")] == [0, 0, 0, 1]
    assert fairness([]) is None


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    """The digits, beside colour images of three classes, which alone would be labels 0-2."""
    root = tmp_path_factory.mktemp("domains") / "paint"
    write_class_folders(root, {"7": 30, "3": 30, "9": 30}, size=12)
    Image.new("RGB", (20, 10), (9, 0, 0)).save(root / "7" / "red.png")
    return {"data.source": ["digits", root], "partition.scheme": "domains", "partition.clients": 5}


def test_domains_get_one_shape_labels_by_name_and_clients_of_their_own(domains):
    data = federation_of(domains | {"data.limit": 60})
    pool = data.pool
    assert (pool.domains, pool.spec.channels) == (["digits", "paint"], 3)
    assert [held.domain for held in data.clients.values()] == ["digits"] * 3 + ["paint"] * 2
    assert [len(held.train) for held in data.clients.values()] == [20, 20, 20, 30, 30]
    for held in data.clients.values():
        numbers = pool.domain_numbers[[*held.train, *held.test]]
        assert {pool.domains[number] for number in numbers} == {held.domain}
    rows = data.clients["client-4"].train
    brightness = pool.inputs(rows).mean((1, 2, 3)) // 60
    assert pool.labels[rows].tolist() == [(7, 3, 9)[int(level)] for level in brightness]
    assert "paint lacks the classes 0, 1, 2" in data.notes[-1]


def test_sources_that_cannot_be_dealt_or_matched_are_refused(domains, tmp_path):
    with pytest.raises(InputError, match="fewer than the 2 domains"):
        federation_of(domains | {"partition.clients": 1})
    words = write_class_folders(tmp_path / "words", {"one": 2, "two": 2})
    with pytest.raises(InputError, match="shares no class name"):
        federation_of({"data.source": ["digits", words]})


@pytest.mark.parametrize("scheme", ["domains", "dirichlet"])
def test_scores_by_domain_and_client_equal_their_definitions(domains, tmp_path, scheme):
    changes = domains | {"partition.scheme": scheme, "data.validation": 0.2, "method": "fedavg"}
    summary, data = quick_run(tmp_path, changes), federation_of(changes)
    pool, model = data.pool, api.load_model(tmp_path, factory="helpers:mlp")
    logits = model(torch.tensor(pool.inputs(np.arange(len(pool.labels))))).detach()
    right = logits.argmax(1).numpy() == pool.labels
    losses = F.cross_entropy(logits, torch.tensor(pool.labels), reduction="none").numpy()
    validation = np.concatenate([held.validation for held in data.clients.values()])

    for domain in summary["domains"]:
        test, held = (pool.within(rows, domain["name"]) for rows in (data.test, validation))
        assert domain["accuracy"] == pytest.approx(right[test].mean())
        assert domain["loss"] == pytest.approx(losses[test].mean(), rel=1e-5)
        assert domain["validation_accuracy"] == pytest.approx(right[held].mean())
    for client in summary["clients"]:
        cells = pool.bins(data.clients[client["name"]].train)
        recalls = [right[data.test[pool.bins(data.test) == cell]].mean() for cell in cells]
        assert client["accuracy"] == pytest.approx(np.mean(recalls))
    for key, rows in (("fairness", summary["clients"]), ("domain_fairness", summary["domains"])):
        assert summary[key] == fairness([(row["accuracy"], row["loss"]) for row in rows])


def test_without_a_global_model_fairness_is_that_of_the_personal_ones(domains, tmp_path):
    summary = quick_run(tmp_path, domains | {"method": "local"})
    scores = [client["personal_accuracy"] for client in summary["clients"]]
    assert summary["fairness"]["min"] == min(scores)
    assert summary["domains"][1]["accuracy"] == pytest.approx(np.mean(scores[3:]))
