"""A spec and a site's report hold only their own modality's fields, and are stored flat."""

import json

import pytest
from pydantic import ValidationError

from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images.spec import ImageSpec
from fedmeadow.common.modalities.registry import modalities
from fedmeadow.common.modalities.tables.spec import Column, TableSpec
from fedmeadow.common.modalities.text.spec import TextEncoder, TextSpec
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.spec import ModelSpec

INPUTS = {
    "cnn": ImageSpec(channels=3, image_size=32),
    "mlp": TableSpec(columns=(Column(name="age", mean=50, scale=10),), missing=("-",)),
    "hf:a/b": TextSpec(encoder=TextEncoder(config="{}", tokenizer_bytes=9, max_tokens=8)),
}


def spec_of(architecture, inputs=None):
    inputs = inputs or INPUTS[architecture]
    return ModelSpec(architecture=architecture, classes=("a", "b"), inputs=inputs)


def test_every_modality_is_tried_here():
    assert {inputs.kind for inputs in INPUTS.values()} == {kind.name for kind in modalities()}


@pytest.mark.parametrize("architecture", INPUTS)
def test_a_spec_reads_back_as_it_was_and_stores_no_other_modality_s_fields(architecture):
    spec = spec_of(architecture)
    stored = json.loads(spec.model_dump_json())
    assert ModelSpec.model_validate(stored) == spec
    common = {"architecture", "task", "classes", "units", "width", "norm", "kind"}
    assert stored.keys() - common == type(spec.inputs).model_fields.keys()


def test_the_manual_s_names_are_attributes_and_keys_of_a_spec_of_images():
    spec = spec_of("cnn")
    assert (spec.image_size, spec.channels, spec.rendering.resize) == (32, 3, "stretch")
    assert spec.model_dump().items() >= {"image_size": 32, "channels": 3, "mean": (0.5,)}.items()


def test_a_table_s_spec_of_0_3_opens_without_its_image_fields():
    stored = spec_of("mlp").model_dump() | {"channels": 1, "image_size": 0, "encoder": None}
    assert ModelSpec.model_validate(stored) == spec_of("mlp")


@pytest.mark.parametrize(
    "damage",
    [{"kind": "sound"}, {"kind": ["images"]}, {"image_size": 0}, {"inputs": {}, "channels": None}],
)
def test_a_damaged_spec_is_not_valid(damage):
    with pytest.raises(ValidationError):
        ModelSpec.model_validate(spec_of("cnn").model_dump() | damage)


@pytest.mark.parametrize(
    ("architecture", "other"), [("cnn", "mlp"), ("mlp", "cnn"), ("my.nets:Net", "hf:a/b")]
)
def test_no_model_is_built_for_another_modality_s_inputs(architecture, other):
    with pytest.raises(InputError, match=f"'{architecture}' does not take"):
        build_model(spec_of(architecture, INPUTS[other]))
