"""Sources of texts: one column of a file of rows."""

import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.files.frame import Joined
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.data.rows.cells import Values
from fedmeadow.common.data.rows.roles import TEXT_HEADINGS, roles_in, text_column
from fedmeadow.common.errors import InputError, import_extra
from fedmeadow.common.modalities.rows.source import RowSource
from fedmeadow.common.modalities.rows.stored import Contents, PooledRows
from fedmeadow.common.modalities.text.spec import MOST_BYTES, TextReport, TextSpec, pack_texts
from fedmeadow.common.text import some

_MOST_PADDED = 2 << 30  # bytes


class TextContents(Contents):
    """All the texts of one source."""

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


class TextSource(RowSource):
    """A source in which one column holds the texts."""

    kind = "text"
    form = TextReport()
    contents_type = TextContents

    @classmethod
    def wanted(cls, spec: TextSpec, reading: Reading) -> Wanted:
        named = reading.data.text_column
        return Wanted((named,) if named else TEXT_HEADINGS, alone=True)

    @classmethod
    def read_by(cls, spec: TextSpec, table: Joined, reading: Reading) -> list[str]:
        return [text_column(table, roles_in(table, reading).features, reading)]

    @classmethod
    def choose_features(
        cls, table: Joined, offered: list[str], reading: Reading, notes: list[str]
    ) -> list[str]:
        heading = text_column(table, offered, reading)
        unused = [other for other in offered if other != heading]
        if unused:
            notes.append(f"Columns of {table.name} that are not used: {some(unused)}.")
        empty = [row for row, text in enumerate(table.column(heading).to_pylist()) if not text]
        if len(empty) == len(table):
            raise InputError(
                f"The column '{heading}' of {table.name} is empty. See data.text-column."
            )
        if empty:
            notes.append(f"{len(empty):,} texts are empty, the first at {table.where(empty[0])}.")
        return [heading]

    @classmethod
    def named_features(cls, features: list[str]) -> dict[str, str]:
        return {"text": features[0]}


class PooledTexts(PooledRows[TextSpec]):
    """The texts of all sources of a pool."""

    def site_report(self, rows: Array, experiment: Experiment, fewest: int) -> TextReport:
        import_extra("transformers", "text", "A site of texts")  # now, and not in round 1
        return TextReport()

    def cells(self, values: Values, rows: Array) -> dict[str, pa.Array]:
        return {"text": values.table.column(values.headings[0]).take(rows)}
