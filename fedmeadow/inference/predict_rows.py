"""The calls of `predict` that its command and the API make."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.notices import logged
from fedmeadow.inference.predict import _reading, predict_files


def reading_for(model: Classifier, overrides: Any) -> Any:
    _reading(model, overrides)
    return overrides


def classify_rows(
    model: Classifier, paths: Sequence[Path], data: Any, full: bool
) -> tuple[Iterator[dict[str, Any]], list[str]]:
    return predict_files(model, paths, data, full, logged()), []
