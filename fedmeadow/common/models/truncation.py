"""Notes on a model's inputs."""

from typing import Any

from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.outputs import count_inputs
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.notices import Notices

TRUNCATED = "truncated_texts"


def note_truncated(model: Classifier, inputs: Any) -> list[str]:
    return truncated_in_words(count_inputs(model, inputs).get(TRUNCATED, 0), model.spec)


def truncated_in_words(count: int, spec: ModelSpec) -> list[str]:
    notices = Notices()
    spec.inputs.note_counts({TRUNCATED: count}, notices)
    return notices.texts()
