"""Texts that are longer than a model reads."""

from torch import Tensor

from fedmeadow.common.inputs.examples import Stream
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.models.text.backbone import TextBackbone

TRUNCATED = "truncated_texts"  # among a client's numbers at the release, and in the summary


def count_truncated(model: Classifier, inputs: Tensor | Stream) -> int:
    backbone = model.backbone
    if not isinstance(backbone, TextBackbone):
        return 0
    batches = inputs.split(model.inputs.chunk)
    return sum(backbone.count_truncated(one) for one in batches if isinstance(one, Tensor))


def note_truncated(model: Classifier, inputs: Tensor | Stream) -> list[str]:
    return truncated_in_words(count_truncated(model, inputs), model.spec)


def truncated_in_words(count: int, spec: ModelSpec) -> list[str]:
    if not (count and spec.encoder):
        return []
    return [
        f"{count:,} texts are truncated: the model reads only the first "
        f"{spec.encoder.max_tokens} tokens of each (model.max-tokens)."
    ]
