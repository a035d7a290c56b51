"""The modalities by name. This is the only module that names one."""

from functools import cache
from pkgutil import resolve_name
from typing import Any, cast

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer, model_validator

from fedmeadow.common.config.data_table import KINDS, Kind
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.base import Modality
from fedmeadow.common.modalities.spec import InputReport, InputSpec

DEFAULT_KIND: Kind = "images"
# In the order in which they are asked whether a source or an experiment is theirs.
_MODALITIES = {
    "images": "images.modality:Images",
    "text": "text.modality:Texts",
    "table": "tables.modality:Tables",
}


@cache
def modality_named(kind: str) -> Modality[Any, Any]:
    """Return the modality of a value of `data.kind`. While that is "auto", it is the default."""
    if kind == "auto":
        return modality_named(DEFAULT_KIND)
    return cast(Modality[Any, Any], resolve_name(f"{__package__}.{_MODALITIES[kind]}")())


def modalities() -> list[Modality[Any, Any]]:
    """Return every modality, in the order in which they are asked."""
    return [modality_named(kind) for kind in _MODALITIES]


def modalities_taking(architecture: str) -> list[Modality[Any, Any]]:
    """Return the modalities that have a model of this name. A user's own has none."""
    return [found for found in modalities() if found.settings.takes(architecture)]


def check_takes(architecture: str, modality: Modality[Any, Any]) -> None:
    """Raise InputError if the model of this name cannot read this kind of data."""
    takers = modalities_taking(architecture)
    if not (modality in takers if takers else modality.settings.takes_own_models):
        raise InputError(
            f"model.name = '{architecture}' does not take {KINDS[modality.name]}. Choose "
            f"{modality.settings.models_in_words}, or set data.kind to what the data is."
        )


class HasInputs(BaseModel, frozen=True):
    """A record whose field `inputs` is of a class that its modality chooses.

    As JSON it is flat, as in every release: `kind` and the fields of `inputs` stand among the
    others. Fields of another modality, which releases up to 0.3 stored too, are passed over.
    """

    inputs: InputSpec | InputReport

    @property
    def kind(self) -> Kind:
        """Its modality's value of `data.kind`."""
        return self.inputs.kind

    @property
    def modality(self) -> Modality[Any, Any]:
        """Its kind of data."""
        return modality_named(self.kind)

    @model_validator(mode="before")
    @classmethod
    def _gather_inputs(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or isinstance(stored.get("inputs"), BaseModel):
            return stored
        kind = stored.get("kind", DEFAULT_KIND)
        if kind not in list(_MODALITIES):
            raise ValueError("its kind of data is not known")
        modality = modality_named(kind)
        is_spec = cls.model_fields["inputs"].annotation is InputSpec
        inputs_type = modality.spec_type if is_spec else modality.report_type
        return stored | {"inputs": inputs_type.model_validate(stored)}

    @model_serializer(mode="wrap")
    def _flatten(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        stored: dict[str, Any] = dump(self)
        stored.pop("inputs", None)
        return stored | {"kind": self.kind} | self.inputs.model_dump()
