"""The encoder that reads a model's texts, and the form in which texts are stored."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from fedmeadow.common.arrays import Array
from fedmeadow.common.errors import ExperimentError
from fedmeadow.common.modalities.spec import InputReport, InputSpec
from fedmeadow.common.notices import Notices

MOST_BYTES = 4096  # of a text; about a thousand English tokens
TRUNCATED = "truncated_texts"  # among a client's numbers at the release, and in the summary
UNREADABLE = "unreadable_texts"  # likewise
_TOLERATED = 0.25  # of a source's texts may be unreadable
_ENOUGH = 10  # unreadable texts, so that no refusal tells of a few patients
_OTHER_ENCODER = (
    "Set model.name to an encoder of their language, such as "
    '"hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2".'
)
Pooling = Literal["mean", "first", "last"]
_POOLED = {
    "mean": "the mean over its tokens",
    "first": "those of its first token",
    "last": "those of its last token",
}


class TextEncoder(BaseModel, frozen=True):
    """A transformer's shape. Its weights and its tokenizer are among the model's arrays."""

    config: str  # JSON, as transformers writes it
    tokenizer_bytes: int = Field(gt=0, le=1 << 27)
    max_tokens: int = Field(ge=3)
    pooling: Pooling = "mean"
    lora_rank: int = Field(0, ge=0)
    prompt: str = ""  # it goes before every text
    lower_case: bool = False  # whatever the tokenizer itself does

    def in_words(self) -> str:
        """Say how a text is read and pooled, for the account of a run."""
        reading = f"The encoder reads up to {self.max_tokens} tokens of a text"
        if self.lower_case:
            reading += ", in lower case"
        if self.prompt:
            reading += f", after the prompt {self.prompt!r}"
        return f"{reading}. A text's features are {_POOLED[self.pooling]}."


class TextReport(InputReport, frozen=True):
    """A site need say nothing of its texts, since the encoder alone decides how they are read."""

    kind = "text"


class TextSpec(InputSpec, frozen=True):
    """The encoder that reads a model's texts."""

    kind = "text"
    counted = (TRUNCATED, UNREADABLE)

    encoder: TextEncoder | None = None  # None until the server has looked it up

    def as_report(self) -> TextReport:
        return TextReport()

    def note_counts(self, counts: Mapping[str, int], notices: Notices) -> None:
        if self.encoder and counts.get(TRUNCATED):
            notices.note(
                f"{counts[TRUNCATED]:,} texts are truncated: the model reads only the first "
                f"{self.encoder.max_tokens} tokens of each (model.max-tokens)."
            )
        if counts.get(UNREADABLE):
            notices.caveat(
                f"{counts[UNREADABLE]:,} texts are in a script that the encoder cannot read, so "
                f"the answers for them mean little. {_OTHER_ENCODER}"
            )

    def check_counts(self, counts: Mapping[str, int], examples: int) -> None:
        if counts[UNREADABLE] >= max(_TOLERATED * examples, _ENOUGH):
            raise ExperimentError(
                "Many texts are in a script that the encoder reads as unknown tokens, or letter "
                f"by letter. {_OTHER_ENCODER} With data.strict = false they are read all the same.",
                f"That holds for {counts[UNREADABLE] / examples:.0%} of them.",
            )


def pack_texts(texts: Sequence[str], width: int = 0) -> Array:
    """Return the texts as they are stored. `width` is by default that of the longest."""
    encoded = [text.encode(errors="replace") for text in texts]
    width = width or min(max([1, *map(len, encoded)]), MOST_BYTES)
    return np.array(encoded, f"S{width}").view(np.uint8).reshape(len(texts), width)


def unpack_texts(packed: Array) -> list[str]:
    """Return stored texts as strings. A letter that the limit has cut in two is dropped."""
    rows = np.ascontiguousarray(packed)
    return [row.decode(errors="ignore") for row in rows.view(f"S{rows.shape[1]}")[:, 0].tolist()]
