"""`fedmeadow partition`: a simulation's clients as site folders."""

import io
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import tomli_w
from PIL import Image

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import COLUMN_KEYS, Data
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.labels.groups import RANKED
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.common.federation.pool import Pool
from fedmeadow.common.inputs.rendering import PLAIN
from fedmeadow.common.site_names import folder_name
from fedmeadow.common.storage import PARTIAL, write_text
from fedmeadow.deployment.rehearsal_rows import write_rows

_IMAGE = pa.struct({"bytes": pa.binary()})
_ROWS = 1024  # in memory at a time


def write_sites(experiment: Experiment, out: Path) -> dict[str, int]:
    """Parquet keeps the order of the examples, classes and groups, and so the weights."""
    final = out / "sites"
    file = out / "experiment.toml"
    if out.is_file() or final.exists() or file.exists():
        raise InputError(f"{out} holds sites already, or is a file. Choose another folder.")
    # Each site holds out its own validation share, as its simulated twin does.
    whole = experiment.changed(data=experiment.data.changed(validation=0.0))
    federation = build_federation(whole)
    staging = out / f".sites{PARTIAL}"
    pool = federation.pool
    sizes = {}
    grouped = pool.is_grouped
    shutil.rmtree(staging, ignore_errors=True)
    for client, holding in federation.holdings.items():
        name = folder_name(client)
        if len(holding.train):
            (staging / name).mkdir(parents=True)
            if pool.spec.kind == "images":
                write_text(staging / name / "classes.txt", "\n".join(pool.spec.classes) + "\n")
            splits = {"train": holding.train, "test": holding.test}
            if len(holding.validation):
                splits["validation"] = holding.validation
            for place, (split, rows) in enumerate(splits.items()):
                # Two hospitals' patient 1 may be dealt to one client, and that is no leak.
                groups = pool.groups[rows] + place * len(pool.groups)
                file_of_split = staging / name / f"{split}.parquet"
                write = _write_split if pool.spec.kind == "images" else write_rows
                write(file_of_split, pool, rows, groups if grouped else None)
            sizes[name] = len(holding.train)
    staging.rename(final)
    deployed = experiment.changed(
        data=_as_written(experiment.data, pool),
        partition=experiment.partition.changed(clients=len(sizes)),
    )
    write_text(file, tomli_w.dumps(deployed.to_tables()))
    return sizes


def _as_written(data: Data, pool: Pool) -> Data:
    """The sites' files have the usual columns, the new names of the classes, and 8 bits."""
    white = pool.spec.rendering.white
    return data.changed(
        **dict.fromkeys(COLUMN_KEYS, ""),
        image_size=pool.spec.image_size,
        task="multi-label" if pool.spec.multi_label else data.task,
        label_separator="",
        rename={},
        classes=list(pool.spec.classes)
        if data.rename or pool.spec.kind != "images"
        else data.classes,
        category_columns=[column.name for column in pool.spec.columns if column.categories],
        number_columns=[column.name for column in pool.spec.columns if not column.categories],
        drop_columns=[],
        strict=False,  # the doubts are settled, and small images may have become equal
        window=data.window if white == PLAIN.white else [0.0, float(white)],
    )


def _write_split(file: Path, pool: Pool, rows: Array, groups: Array | None) -> None:
    label = pa.list_(pa.uint8()) if pool.spec.multi_label else pa.int64()
    schema = pa.schema({"image": _IMAGE, "label": label})
    if groups is not None:
        schema = schema.append(pa.field("group", pa.int64())).with_metadata({RANKED: b"true"})
    with pq.ParquetWriter(file, schema) as writer:
        for start in range(0, len(rows), _ROWS):
            chunk = rows[start : start + _ROWS]
            images = [{"bytes": _png(pixels)} for pixels in pool.images(chunk)]
            columns = {"image": images, "label": pool.labels[chunk].tolist()}
            if groups is not None:
                columns["group"] = groups[start : start + _ROWS]
            writer.write_table(pa.table(columns, schema))


def _png(pixels: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    return file.getvalue()
