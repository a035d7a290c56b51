"""What tables and texts share as modalities: reading rows that have no labels."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.files.frame import Joined
from fedmeadow.common.data.folders import check_names
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.modalities.base import Answer, Answering, Modality, Report, Spec
from fedmeadow.common.modalities.rows.files import row_files
from fedmeadow.common.modalities.rows.source import RowSource
from fedmeadow.common.modalities.sources import Unlabelled
from fedmeadow.common.names.column_roles import split_in
from fedmeadow.common.notices import Notices

_BATCH = 1024


class RowModality(Modality[Spec, Report]):
    """A modality whose examples are the rows of CSV, Excel, JSON Lines or Parquet files."""

    places = ("path", "line")
    source_type: type[RowSource]

    def site_sources(self, root: Path, reading: Reading, notices: Notices) -> list[Path]:
        """Each file or folder at the top is a site, unless its name makes it a split."""
        entries = sorted({root / file.relative_to(root).parts[0] for file in row_files(root)})
        if len(entries) < 2 or any(split_in(entry.stem) for entry in entries):
            return [root]
        check_names(root, [entry.name for entry in entries])
        return entries

    def open(self, name: str, reading: Reading) -> RowSource:
        return self.source_type(name, reading)

    def read_unlabelled(self, name: str, spec: Spec, data: Data, notices: Notices) -> Unlabelled:
        _, inputs = self.source_type.read_unlabelled(name, spec, data, notices)
        return Unlabelled(lambda: inputs, hashlib.sha256(inputs.tobytes()).hexdigest())

    def predict(
        self, paths: Sequence[Path], spec: Spec, data: Data, answer: Answering, notices: Notices
    ) -> Iterator[Answer]:
        """Every file is read first, so a fault comes before any answer."""
        read = self.source_type.read_unlabelled
        files = [file for path in paths for file in row_files(path) or [path]]
        tables = [read(str(file), spec, data, notices) for file in files]
        return (row for table, inputs in tables for row in _answers(table, inputs, answer))


def _answers(table: Joined, inputs: Array, answer: Answering) -> Iterator[Answer]:
    [frame] = table.frames
    for start in range(0, len(frame), _BATCH):
        lines = frame.lines[start : start + _BATCH].tolist()
        origins = [f"line {line} of {frame.file}" for line in lines]
        for line, row in zip(lines, answer(inputs[start : start + _BATCH], origins), strict=True):
            yield {"path": str(frame.file), "line": line, **row}
