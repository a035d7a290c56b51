"""Sources of texts: one column of a file of rows."""

from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.files.frame import Joined
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.files.read_frame import read_frame
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.errors import InputError, import_extra
from fedmeadow.common.modalities.rows.cells.column import Cells
from fedmeadow.common.modalities.rows.cells.values import Values
from fedmeadow.common.modalities.rows.modality import PooledRows
from fedmeadow.common.modalities.rows.source import RowSource, label_headings, roles_in
from fedmeadow.common.modalities.spec import InputSpec
from fedmeadow.common.modalities.text.spec import MOST_BYTES, TextReport, TextSpec, pack_texts
from fedmeadow.common.names.column_roles import heading_key
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.text import some

_USUAL_HEADINGS = ("text", "sentence", "review", "note", "notes", "report", "message", "comment")
_SAMPLE = 2000  # rows
_MOST_PADDED = 2 << 30  # bytes


def holds_texts(file: Path, reading: Reading) -> bool:
    """Say whether a file of rows holds texts. A table may have a column of remarks too."""
    table = Joined(str(file), [read_frame(file, label_headings(reading))])
    if reading.data.text_column:
        return reading.data.text_column != NONE
    features = roles_in(table, reading).features
    keys = list(map(heading_key, features))
    if "text" in keys or (len(keys) == 1 and keys[0] in _USUAL_HEADINGS):
        return True
    prose = _prose_columns(table, features, reading)
    if not prose:
        return False
    others = [heading for heading in features if heading not in prose]
    cells = (Cells(heading, table.column(heading), reading.data) for heading in others)
    return sum(not column.is_identifier() for column in cells) <= 1


class TextSource(RowSource):
    """A source in which one column holds the texts."""

    kind = "text"
    form = TextReport()

    @staticmethod
    def encode(values: Values, spec: TextSpec) -> Array:
        texts = values.table.column(values.headings[0])
        longest = min(pc.max(pc.binary_length(texts)).as_py() or 0, MOST_BYTES)
        if len(texts) * longest > _MOST_PADDED:
            raise InputError(
                f"{values.table.name} has {len(texts):,} texts of up to {longest:,} bytes. Their "
                f"number times that length is limited to {_MOST_PADDED >> 30} GiB."
            )
        return pack_texts(texts.to_pylist())

    def take(self, rows: Array, spec: InputSpec) -> Array:
        """Pad them only to the longest among them, since one long text would widen all."""
        texts = self._texts.take(rows) if len(rows) else self._texts
        width = min(pc.max(pc.binary_length(texts)).as_py() or 1, MOST_BYTES)
        return pack_texts(texts.to_pylist() if len(rows) else [], width)

    @cached_property
    def _texts(self) -> pa.StringArray:
        return self.values.table.column(self.values.headings[0])

    @classmethod
    def wanted(cls, spec: TextSpec, reading: Reading) -> Wanted:
        named = reading.data.text_column
        return Wanted((named,) if named else _USUAL_HEADINGS, alone=True, by_line=not named)

    @classmethod
    def read_by(cls, spec: TextSpec, table: Joined, reading: Reading) -> list[str]:
        return [_text_column(table, roles_in(table, reading).features, reading)]

    def _choose_features(self) -> list[str]:
        table = self._table
        heading = _text_column(table, self.roles.features, self.reading)
        unused = [other for other in self.roles.features if other != heading]
        if unused:
            self._notices.note(f"Columns of {table.name} that are not used: {some(unused)}.")
        empty = [row for row, text in enumerate(table.column(heading).to_pylist()) if not text]
        if len(empty) == len(table):
            raise InputError(
                f"The column '{heading}' of {table.name} is empty. See data.text-column."
            )
        if empty:
            first = table.where(empty[0])
            self._notices.note(f"{len(empty):,} texts are empty, the first at {first}.")
        return [heading]

    def _named_features(self) -> dict[str, str]:
        return {"text": self.values.headings[0]}


class PooledTexts(PooledRows[TextSpec]):
    """The texts of all sources of a pool."""

    def site_report(self, rows: Array, experiment: Experiment, fewest: int) -> TextReport:
        import_extra("transformers", "text", "A site of texts")  # now, and not in round 1
        return TextReport()

    def cells(self, values: Values, rows: Array) -> dict[str, pa.Array]:
        return {"text": values.table.column(values.headings[0]).take(rows)}


def _text_column(table: Joined, features: list[str], reading: Reading) -> str:
    """Return the column that is named, or is called text, or that alone holds prose."""
    has = f"It has: {some(table.headings, 20)}."
    named = reading.data.text_column
    if named not in ("", NONE):
        for heading in table.headings:
            if column_key(heading) == column_key(named):
                return heading
        raise InputError(f"data.text-column: {table.name} has no column '{named}'. {has}")
    plain = [heading for heading in features if heading_key(heading) == "text"]
    usual = [heading for heading in features if heading_key(heading) in _USUAL_HEADINGS]
    found = plain or _prose_columns(table, features, reading) or usual or features
    if len(found) != 1:
        raise InputError(f"Name the column of texts in {table.name} with data.text-column. {has}")
    return found[0]


def _prose_columns(table: Joined, features: list[str], reading: Reading) -> list[str]:
    columns = (table.column(heading, everywhere=False) for heading in features)
    samples = Cells.samples(features, columns, _SAMPLE, reading.data)
    return [cells.heading for cells in samples if cells.is_prose()]
