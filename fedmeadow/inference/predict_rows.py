"""A model's answers for the rows of a table, or for texts."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import validate
from fedmeadow.common.data.rows.files import row_files
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.truncation import note_truncated
from fedmeadow.inference.predict import answers_of, check_outputs, masked_classes

if TYPE_CHECKING:
    from fedmeadow.common.data.rows.unlabelled import Unlabelled

_READ = {
    "images": (),
    "table": ("data.missing", "data.decimal", "data.strict"),
    "text": ("data.text-column",),
}


def reading_for(model: Classifier, overrides: Mapping[str, Any]) -> Data:
    known = _READ[model.spec.kind]
    for key in (key for key in overrides if key not in known):
        raise InputError(
            f"A prediction of this model does not read '{key}'. It takes: "
            f"{', '.join(known) or 'no keys'}."
        )
    return validate(Data, read_tables(None, overrides).get("data", {}), "data.")


def classify_rows(
    model: Classifier, paths: Sequence[Path], data: Data, probabilities: bool
) -> tuple[Iterator[dict[str, Any]], list[str]]:
    """An answer a row, and notes. Every file is read first, so a fault comes before any answer."""
    from fedmeadow.common.data.rows.unlabelled import read_unlabelled  # Arrow is slow to import

    read = []
    notes = masked_classes(model)
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        for file in row_files(path) or [path]:
            own = read_unlabelled(str(file), model.spec, data)
            read.append(own)
            notes += own.notes + note_truncated(model, torch.from_numpy(own.inputs))
    return (row for own in read for row in _answers(model, own, probabilities)), notes


def _answers(
    model: Classifier, read: "Unlabelled", probabilities: bool
) -> Iterator[dict[str, Any]]:
    [frame] = read.table.frames
    device = next(model.parameters()).device
    for start in range(0, len(frame), size := model.inputs.chunk):
        lines = frame.lines[start : start + size].tolist()
        inputs = torch.from_numpy(read.inputs[start : start + size]).to(device)
        with torch.no_grad():
            logits = model.classify(model.extract(inputs))
        check_outputs(logits, [f"line {line} of {frame.file}" for line in lines])
        for line, answer in zip(lines, answers_of(model, logits, probabilities), strict=True):
            yield {"path": str(frame.file), "line": line, **answer}
