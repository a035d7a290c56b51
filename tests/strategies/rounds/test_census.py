"""The centre and the scale of a target reach every model, from one total of all clients."""

import numpy as np
import pytest
from helpers import checkpoint, federation_of, interrupted, quick_run, write_class_folders
from inline_sites import InlineSites

from fedmeadow import api
from fedmeadow.client.numpy_client import MeadowClient
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.model_file import read_model
from fedmeadow.common.privacy.census import Census
from fedmeadow.common.tasks.registry import DEFAULT_TASK, task_type

LARGE = 2**26  # so that a client's sum is near the largest that a task may send


@pytest.fixture
def seen(monkeypatch):
    """The default task takes its labels' mean as its centre, and their number as its scale."""
    seen = {"totals": [], "trained with": set()}
    train = MeadowClient.train

    def unit_sums(_task, targets, _groups):
        return np.array([len(targets), -LARGE * targets.sum()], np.float64)

    def units_from(_task, sums):
        seen["totals"].append(sums)
        return -sums[1] / LARGE / sums[0], sums[0]

    def watched(client, request, *rest):
        task = client._model(request).task
        seen["trained with"].add((task.centre, task.scale))
        return train(client, request, *rest)

    monkeypatch.setattr(task_type(DEFAULT_TASK), "unit_sums", unit_sums)
    monkeypatch.setattr(task_type(DEFAULT_TASK), "units_from", units_from)
    monkeypatch.setattr(MeadowClient, "train", watched)
    return seen


@pytest.mark.parametrize("secure", [False, True])
def test_simulated_clients_agree_on_the_units_and_keep_them_on_a_resume(tmp_path, seen, secure):
    changes = {"privacy.secure": secure, "method": "fedavg"}
    federation = federation_of(changes)
    rows = np.concatenate([holding.train for holding in federation.clients.values()])
    units = (pytest.approx(federation.pool.labels[rows].mean()), len(rows))

    interrupted(tmp_path, changes, 2)
    assert checkpoint(tmp_path).units == units
    api.run(None, {}, out=tmp_path, resume=True, engine="inline")
    assert len(seen["totals"]) == 1
    assert list(seen["trained with"]) == [units]
    assert read_model(tmp_path / "model.safetensors", "helpers:mlp").spec.units == units


@pytest.mark.parametrize("secure", [False, True])
def test_real_sites_get_the_units_and_hide_their_sums_if_asked(tmp_path, monkeypatch, seen, secure):
    sizes = {"north": {"a": 20, "b": 10}, "south": {"a": 10, "b": 30}}
    data = {name: write_class_folders(tmp_path / name, held) for name, held in sizes.items()}
    sites = InlineSites(tmp_path, data, monkeypatch)
    settings = {
        "model.name": "helpers:mlp",
        "data.image-size": 8,
    }
    sites.serve(settings | {"rounds": 1, "method": "fedavg", "privacy.secure": secure})

    units = (pytest.approx(32 / 56), 56)
    assert list(seen["trained with"]) == [units]
    files = [sites.out / "model.safetensors", *(tmp_path / "state").rglob("model.safetensors")]
    assert [read_model(file, "helpers:mlp").spec.units for file in files] == [units] * 3
    assert sum("units" in answer for answer in sites.clear) == (0 if secure else 2)


def test_a_privacy_budget_refuses_a_task_that_needs_units(tmp_path, seen):
    with pytest.raises(InputError, match=r"cannot be used with privacy\.epsilon: the centre"):
        quick_run(tmp_path, {"privacy.epsilon": 4, "method": "fedavg"})
    assert not seen["totals"]


def test_classes_need_no_units(tmp_path):
    quick_run(tmp_path, {"rounds": 1, "method": "fedavg"})
    assert checkpoint(tmp_path).units is None


@pytest.mark.parametrize(
    ("cells", "lost", "words"),
    [(("a", "b", "c"), ["b", "c"], "classes b, c"), (("examples",), ["examples"], "examples")],
)
def test_lost_examples_are_called_classes_only_where_there_are_some(cells, lost, words):
    assert Census(cells).in_words(lost) == words
