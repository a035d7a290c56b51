"""Each array's role is what the model says, and frozen arrays travel once."""

import numpy as np
import pytest
import torch
from helpers import (
    CLASS_METHODS,
    assert_same,
    checkpoint,
    interrupted,
    metrics,
    only,
    quick_run,
    tiny_model,
    weights,
    write_class_folders,
)
from threaded_sites import NAMES, SETTINGS
from torch import nn

from fedmeadow.client import state as client_state
from fedmeadow.common.arrays import Role
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol import wire
from fedmeadow.server.grids.inline import InlineGrid
from fedmeadow.strategies.experiment import make_experiment

HEAD_ONLY = {"model.name": "convnet", "model.tune": "head", "data.limit": 200}


class Misleading(nn.Module):
    """Its names suggest the wrong role for each of its tensors."""

    def __init__(self):
        super().__init__()
        self.running_mean = nn.Parameter(torch.zeros(64))
        self.weight = nn.Parameter(torch.ones(64), requires_grad=False)
        self.register_buffer("bias", torch.zeros(1))
        self.register_buffer("steps", torch.tensor(2**40 + 1))

    def forward(self, inputs):
        if self.training:
            self.bias.fill_(1.0)
        return inputs * self.weight + self.running_mean


def misleading(num_classes, in_channels):
    return nn.Sequential(nn.Flatten(), Misleading(), nn.Linear(64, num_classes))


def test_roles_come_from_the_model_and_not_from_names(tmp_path):
    assert tiny_model("test_layout:misleading").backbone_layout == {
        "backbone.1.running_mean": Role.TRAINABLE,
        "backbone.1.weight": Role.FROZEN,
        "backbone.1.bias": Role.STATISTIC,
        "backbone.1.steps": Role.COUNTER,
    }
    changes = {"model.name": "test_layout:misleading", "method": "fedavgm", "rounds": 1}
    for lr in (1.0, 3.0):
        quick_run(tmp_path / str(lr), changes | {"fedavgm.lr": lr})
    plain, tripled = (only("backbone", weights(tmp_path / lr)) for lr in ("1.0", "3.0"))
    learnt = plain["backbone.1.running_mean"]
    assert learnt.any()
    np.testing.assert_allclose(tripled["backbone.1.running_mean"], 3 * learnt, atol=1e-7)
    assert (tripled["backbone.1.bias"], tripled["backbone.1.steps"]) == (1, 2**40 + 1)


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_a_round_after_the_first_sends_only_the_head(tmp_path, monkeypatch, optimiser):
    call, sizes = InlineGrid._call, []

    def weight_of(content):
        """Histograms and their edges are not weights, and are never in single precision."""
        arrays = (array for record in content.array_records.values() for array in record.values())
        return sum(len(array.data) for array in arrays if array.dtype == "float32")

    def weigh(grid, message):
        sizes.append(weight_of(message.content))
        sizes.append(weight_of((reply := call(grid, message)).content))
        return reply

    monkeypatch.setattr(InlineGrid, "_call", weigh)
    quick_run(tmp_path, HEAD_ONLY | {"method": "fedavg+prior", "train.optimizer": optimiser})
    start, end = tiny_model("convnet", classes=10).arrays(), weights(tmp_path)
    assert_same(only("backbone", end), only("backbone", start))
    assert (end["head.weight"] != start["head.weight"]).any()
    head, backbone = (wire.to_record(only(p, end)).count_bytes() for p in ("head", "backbone"))
    [whole] = [size for size in sizes if size > 3 * head]
    assert whole == pytest.approx(backbone + head, rel=0.01)
    first, *later = metrics(tmp_path)
    assert first["bytes_down"] == pytest.approx(4 * (backbone + head), rel=0.02)
    for line in later:
        assert 0 < line["bytes_up"] / 4 - head < 2000
        assert 0 < line["bytes_down"] / 4 - head < 4000


def test_sites_keep_the_frozen_arrays_and_get_them_again_if_they_are_lost(sites, tmp_path):
    changes, kinds = HEAD_ONLY | {"method": "scaffold+lda", "lda.secure": True}, []
    changes["data.limit"] = 0

    def as_a_new_process(kind):
        client_state.forget_frozen()
        kinds.append(kind)

    def damage(event):
        if event["event"] == "round" and event["round"] == 2:
            [file] = (sites.root / "state" / "client-2").glob("*/frozen.safetensors")
            file.write_bytes(file.read_bytes()[:-1] + b"!")

    sites.join(*NAMES[:2])
    sites.join("client-2", hear=as_a_new_process)
    assert sites.serve(changes, on=damage)["caveats"] == []
    assert kinds[1 : kinds.index("evaluate")] == ["train"] * (3 + 1)
    quick_run(tmp_path / "simulated", SETTINGS | changes)
    assert_same(weights(sites.out), weights(tmp_path / "simulated"))


NEED_A_BACKBONE = {"alignment", "fedbabu", "fedrep", "moon", "heterofl", "fedrolex", "fedfd"}
NEED_A_BACKBONE |= {"virtual-images"}
NEED_SGD = {"scaffold", "fednova", "qfedavg"}
OFTEN = {"fedloge", "fedetf", "fedpw", "feddf", "ditto", "scaffold", *NEED_A_BACKBONE, *NEED_SGD}


@pytest.mark.parametrize(
    ("changes", "refusing", "reason"),
    [
        (HEAD_ONLY, NEED_A_BACKBONE, r'model\.tune = "head": \w+'),
        ({"train.optimiser": "adamw", "data.limit": 200}, NEED_SGD, "holds only for SGD"),
    ],
    ids=["head", "adamw"],
)
@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=() if name in OFTEN else pytest.mark.exhaustive)
        for name in CLASS_METHODS
    ],
)
@pytest.mark.sampled
def test_a_method_resumes_with_it_or_says_why_not(tmp_path, method, changes, refusing, reason):
    changes = changes | {"method": method, "rounds": 2}
    if method == "alignment":
        changes["model.name"] = "convnet"
    if method == "fedmd":
        changes["distill.proxy"] = write_class_folders(tmp_path / "proxy", {"any": 9})
    if method in refusing:
        with pytest.raises(InputError, match=f"'{method}' cannot be used .*{reason}"):
            quick_run(tmp_path / "run", changes)
        return
    unbroken = quick_run(tmp_path / "run", changes)
    assert (unbroken["caveats"], unbroken["personal_accuracy"] is None) == ([], False)
    assert quick_run(interrupted(tmp_path / "again", changes, 1), changes, resume=True) == unbroken
    if changes.get("model.tune"):
        start = tiny_model("convnet", classes=10).arrays()
        assert_same(only("backbone", checkpoint(tmp_path / "run").model), only("backbone", start))


def test_adamw_has_its_own_default_rate_and_a_file_may_spell_it_with_a_z(tmp_path):
    (file := tmp_path / "e.toml").write_text('[train]\noptimizer = "adamw"\n')
    rates = [
        make_experiment(read_tables(file, changes)).train.lr
        for changes in ({}, {"train.optimiser": "sgd"}, {"train.lr": 0.5})
    ]
    assert rates == [0.001, 0.02, 0.5]
