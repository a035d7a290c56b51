"""split.csv: which of a site's examples it trained on, validated on and tested on."""

from contextlib import suppress

from fedmeadow.client.worker import ClientData
from fedmeadow.common.errors import InputError
from fedmeadow.common.storage import write_bytes
from fedmeadow.common.text import csv_line

SPLIT_FILE = "split.csv"


def write_split_record(client: ClientData) -> None:
    """Write the file, which stays at the site. It names an example by its file or its row."""
    worker = client.worker
    pool = worker.pool
    names: list[str] = []
    with suppress(InputError, OSError):  # a source that has gone must not cost the release
        names = worker.example_names
    splits = {int(r): s for s in ("train", "validation", "test") for r in client.rows(s)}
    lines = [csv_line(["row", "example", "label", "group", "split"])]
    for row, split in sorted(splits.items()):
        name = names[row] if row < len(names) else ""
        label = pool.targets[row : row + 1].as_text()[0]
        lines.append(csv_line([row, name, label, int(pool.groups[row]), split]))
    content = "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")
    write_bytes(client.folder / SPLIT_FILE, content, private=True)
