"""Small sources in each format, and what the product makes of them."""

import io
import json
import struct
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from helpers import federation_of
from PIL import Image

from fedmeadow.common.config.file import read_tables
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.strategies.experiment import make_experiment

FORMATS = ("folders", "manifest", "npz", "parquet", "hub")


def pictures(count, size=8):
    return np.random.default_rng(0).integers(256, size=(count, size, size), dtype=np.uint8)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def write_parquet(file, images, labels, names=None, paths=(), **columns):
    """`names` maps a column to the names of its numbers, as Hugging Face stores them."""
    features = {c: {"names": list(n), "_type": "ClassLabel"} for c, n in (names or {}).items()}
    stored = json.dumps({"info": {"features": features | {"image": {"_type": "Image"}}}})
    cells = [{"bytes": png(image), "path": path} for image, path in zip_longest(images, paths)]
    table = pa.table({"image": cells, "label": labels, **columns}, metadata={"huggingface": stored})
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, file)


def write_idx(root, images, labels):
    for name, array in (("images-idx3", images), ("labels-idx1", np.uint8(labels))):
        header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
        (root / f"train-{name}-ubyte").write_bytes(header + array.tobytes())
    return root


def write_source(root, kind, labels, images=None, **columns):
    """The source's name. Folders have no `columns`."""
    images = pictures(len(labels)) if images is None else images
    root.mkdir(parents=True, exist_ok=True)
    if kind == "npz":
        np.savez(root / "all.npz", x=images, y=labels, **columns)
        return str(root / "all.npz")
    if kind in ("parquet", "hub"):
        write_parquet(root / "train.parquet", images, labels, **columns)
        return f"hf:{root}" if kind == "hub" else str(root)
    paths = [f"{label if kind == 'folders' else 'img'}/{n}.png" for n, label in enumerate(labels)]
    for path, image in zip(paths, images, strict=True):
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).write_bytes(image if isinstance(image, bytes) else png(image))
    if kind == "folders":
        return str(root)
    rows = [("path", "label", *columns), *zip(paths, labels, *columns.values(), strict=True)]
    (root / "list.csv").write_bytes("".join(",".join(map(str, r)) + "\n" for r in rows).encode())
    return str(root / "list.csv")


def load(source, changes=None):
    return federation_of({"data.source": source, "partition.clients": 1} | (changes or {}))


def load_any(source, changes=None):
    """As `load`, with no key that is only for images."""
    keys = {"data.source": source, "partition.clients": 1} | (changes or {})
    return build_federation(make_experiment(read_tables(None, keys)))


def notes_of(source, changes=None):
    return "\n".join(load(source, changes).notes)


_drawn = np.random.default_rng(1)


def banded(kind, side=8):
    """Noise that no other call gives, with a bright band whose place tells the class."""
    pixels = _drawn.integers(90, size=(side, side), dtype=np.uint8)
    pixels[2 * kind : 2 * kind + 2] += 150
    return pixels


def write_image(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(banded(pixels) if isinstance(pixels, int) else pixels).save(file)


def write_rows(file, rows, separator=","):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))


def kinds_of(federation, rows):
    """Which class each image shows, by its band, beside the class that it was given."""
    images, pool = federation.pool.inputs(rows)[..., 0], federation.pool
    bands = images.reshape(len(rows), 4, -1).mean(2).argmax(1).tolist()
    return set(zip(bands, (pool.spec.classes[label] for label in pool.labels[rows]), strict=True))


def sizes_of(federation):
    held = federation.clients.values()
    return tuple(sum(len(getattr(h, s)) for h in held) for s in ("train", "validation", "test"))
