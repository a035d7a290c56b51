"""model.safetensors: the weights together with all that inference needs."""

import warnings
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.classifier import OFFSET, Classifier
from fedmeadow.common.models.outputs import probe
from fedmeadow.common.models.spec import ModelSpec, is_factory
from fedmeadow.common.models.weights_file import MODEL_FILE, MODEL_FORMAT, PERSONAL_FILE
from fedmeadow.common.storage import read_header
from fedmeadow.common.tasks.decision import LIKELIEST, Decision

NO_GLOBAL_HEAD = (
    "This method trains no global head, or keeps other layers at the clients, so "
    "model.safetensors cannot predict. Use clients/NAME/personal.safetensors."
)


def save_model(
    path: Path,
    spec: ModelSpec,
    arrays: Arrays,
    head_trained: bool = True,
    decision: Decision = LIKELIEST,
) -> None:
    """Write a model file. `head_trained` is false if the method makes only personal heads."""
    details = {"spec": spec.model_dump(), "head_trained": head_trained}
    if decision != LIKELIEST:
        details["decision"] = decision.model_dump()
    MODEL_FORMAT.write(path, arrays, details)


def check_predicts(model: Classifier) -> Classifier:
    """Return the model, or raise InputError if its head was never trained."""
    if not model.head_trained:
        raise InputError("This run's method has no global model. Choose a personal one: --client.")
    return model


def model_file_in(path: Path) -> Path:
    """Return the file of a folder's global model, or of a personal one that a method has made."""
    if not path.is_dir():
        return path
    shared = path / MODEL_FILE
    personal = path / PERSONAL_FILE
    if not personal.exists() or (shared.exists() and _differ_by_a_mask_at_most(personal, shared)):
        return shared
    return personal


def _differ_by_a_mask_at_most(personal_file: Path, shared_file: Path) -> bool:
    personal, _ = MODEL_FORMAT.read(personal_file)
    shared, details = MODEL_FORMAT.read(shared_file)
    if not details.get("head_trained"):
        return False
    personal_offset = np.asarray(personal.pop(OFFSET, 0.0))
    shared_offset = np.asarray(shared.pop(OFFSET, 0.0))
    return (
        bool((np.isinf(personal_offset) | (personal_offset == shared_offset)).all())
        and personal.keys() == shared.keys()
        and all(np.array_equal(personal[name], shared[name]) for name in shared)
    )


def read_model(path: Path, factory: str | None = None) -> Classifier:
    """Return the model of a file or a folder, in evaluation mode.

    A file never chooses code to run: one that a user's own code built needs that as `factory`.
    """
    path = model_file_in(path)
    arrays, details = MODEL_FORMAT.read(path)
    try:
        spec = ModelSpec.model_validate(details.get("spec"))
        decision = Decision.model_validate(details.get("decision", {}))
    except ValueError:
        raise InputError(f"The model {path} is damaged: its description is not valid.") from None
    spec = spec.with_inputs(spec.inputs.upgraded(read_header(path)["format"]))
    if factory is not None:
        spec = spec.model_copy(update={"architecture": factory})
    elif is_factory(spec.architecture):
        raise InputError(
            f"{path} was built by '{spec.architecture}', and loading it runs that code. "
            "If you trust it, pass that name as the factory."
        )
    if not details.get("head_trained"):
        warnings.warn(f"{path}: {NO_GLOBAL_HEAD}", stacklevel=3)
    model = build_model(spec)
    model.head_trained = bool(details.get("head_trained"))
    model.decision = decision
    try:
        model.adopt(arrays).eval()
        outputs = probe(model).shape[1]
    except (KeyError, RuntimeError) as error:
        raise InputError(f"{path} does not fit '{spec.architecture}': {error}") from None
    if outputs != len(spec.classes):
        raise MODEL_FORMAT.damaged(path, f"it names {len(spec.classes)} classes for {outputs}")
    if len(decision.shifts) not in (0, outputs):
        raise MODEL_FORMAT.damaged(path, f"it has {len(decision.shifts)} shifts for {outputs}")
    return model
