"""What must hold for each method in the registry."""

import re
from pathlib import Path

import pytest
from helpers import (
    CLASS_METHODS,
    QUICK,
    assert_same,
    federation_info,
    interrupted,
    plain_plan,
    quick_run,
    random_examples,
    tiny_model,
    weights,
    write_class_folders,
)

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.training.loop import train
from fedmeadow.strategies.contract.views import Local
from fedmeadow.strategies.registry import METHODS, make_part

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.filterwarnings("ignore:.*no global head")
@pytest.mark.parametrize("method", CLASS_METHODS)
@pytest.mark.sampled
def test_it_resumes_to_the_same_models_with_batchnorm_and_partial_rounds(tmp_path, method):
    changes = {"method": method, "model.name": "convnet", "data.limit": 120, "train.fraction": 0.5}
    if method == "fedmd":
        changes["distill.proxy"] = write_class_folders(tmp_path / "proxy", {"any": 9})
    unbroken = quick_run(tmp_path / "unbroken", changes)
    resumed = interrupted(tmp_path / "resumed", changes, 2)
    assert quick_run(resumed, changes, resume=True) == unbroken
    assert unbroken["personal_accuracy"] is not None
    assert_same(api.load_model(resumed).arrays(), weights(tmp_path / "unbroken"))
    for file in resumed.glob("clients/*/personal.safetensors"):
        twin = tmp_path / "unbroken" / file.relative_to(resumed)
        assert_same(api.load_model(file).arrays(), api.load_model(twin).arrays())


class Stepped(Exception):  # noqa: N818
    """Ends a part's round early: what follows training does read values from the device."""


# CReFF and FedMD change no step, and read from the device or the proxy before they train.
@pytest.mark.parametrize("method", sorted(set(CLASS_METHODS) - {"creff", "fedmd"}))
@pytest.mark.sampled
def test_its_step_needs_no_cpu_tensor_and_no_sync(method):
    part = make_part(method, read_tables(None, QUICK).get(method, {}))
    settings = {"method": method, "model.name": "convnet", "distill.proxy": "usps"}
    part.meet(federation_info(settings, tiny_model("convnet").spec))
    head = part.begin(tiny_model("convnet").arrays())
    model = tiny_model("convnet", device="meta")
    with pytest.warns(UserWarning, match="meta"):
        model.adopt(head)
    examples = random_examples(8, device="meta")
    local = Local(model, examples, plain_plan(batch_size=4, clip=1.0), 3, received=part.payload())

    def proceed():
        assert train(model, examples, local.plan).loss.is_meta
        raise Stepped

    with pytest.raises(Stepped):
        part.train(local, proceed)


def test_every_key_is_in_the_manual():
    documented = set(re.findall(r"`([\w.-]+)`", (DOCS / "reference/keys.md").read_text()))
    options = {name: make_part(name, {}).options.model_dump() for name in METHODS}
    assert set(Experiment(options=options).to_flat()) - documented == set()
    assert all(f"`{name}`" in (DOCS / "reference/methods.md").read_text() for name in METHODS)
