"""Opens a source as what it holds: images, a table or texts."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from fedmeadow.common.config.data_table import HUB, KINDS, TABLES, Kind
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.cached.decoded import Decoded
from fedmeadow.common.data.cached.image_source import CachedSource
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.data.rows.files import row_files
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.text import some

if TYPE_CHECKING:  # Arrow is slow to import, and images seldom need it
    from fedmeadow.common.data.rows.source import RowSource
    from fedmeadow.common.data.rows.stored import StoredRows

AnySource: TypeAlias = "CachedSource | RowSource"


def kind_of(source: str, reading: Reading) -> Kind:
    """What is no file of rows counts as images, whose readers say what is wrong with it."""
    if reading.data.kind != "auto":
        return reading.data.kind
    if source in TABLES:
        return "table"
    if source.startswith(HUB) and reading.data.text_column not in ("", NONE):
        return "text"
    is_manifest = reading.first_format or reading.column("path") not in ("", NONE)
    if is_manifest or not (root := Path(source)).is_absolute() or not (files := row_files(root)):
        return "images"
    from fedmeadow.common.data.rows.kind import kind_of_files

    return kind_of_files(root, files, reading)


def one_kind(kinds: Mapping[str, Kind]) -> Kind:
    """Of several sources or sites."""
    holders = {kind: [name for name in kinds if kinds[name] == kind] for kind in kinds.values()}
    if len(holders) > 1:
        held = "; ".join(f"{some(names)}: {KINDS[kind]}" for kind, names in holders.items())
        raise InputError(
            f"The data is not of one kind. It was read as follows. {held}. Where that is wrong, "
            "set data.kind."
        )
    return next(iter(holders))


def check_kind(experiment: Experiment, kinds: Mapping[str, Kind]) -> Kind:
    """An experiment whose kind is still open has the defaults of images."""
    held = one_kind(kinds)
    asked = experiment.data.kind.replace("auto", "images")
    if held != asked:
        raise InputError(
            f"The experiment is for {KINDS[asked]}, and the data of {some(kinds)} was read as "
            f'{KINDS[held]}. Set data.kind = "{held}" in the experiment, or tell a site what it '
            f"holds with --set data.kind={asked}."
        )
    return held


def open_source(name: str, reading: Reading, spec: ModelSpec | None) -> AnySource:
    """Where the model is given, it settles what this data alone may not show."""
    kind = spec.kind if spec else kind_of(name, reading)
    if spec and spec.missing:
        reading = replace(reading, data=spec.reading(reading.data))
    source = _open(name, kind, reading)
    if spec is None or source.as_found.several == spec.multi_label:
        return source
    if not spec.multi_label:
        raise InputError(f"{name} has several labels an example, and the model answers with one.")
    return _open(name, kind, replace(reading, data=reading.data.changed(task="multi-label")))


def stored_in(
    source: AnySource, spec: ModelSpec, validation: bool = False
) -> "Decoded | StoredRows":
    """Its training and test examples, or those of its validation split."""
    if isinstance(source, CachedSource):
        return source.decoded(spec.image_size, spec.channels, spec.rendering, validation)
    return source.stored(validation)


def _open(name: str, kind: Kind, reading: Reading) -> AnySource:
    if kind == "images":
        if name in TABLES:
            raise InputError(f"{name} is a table, and holds no images.")
        return CachedSource(name, reading=reading)
    from fedmeadow.common.data.rows.source import RowSource

    return RowSource(name, kind, reading)
