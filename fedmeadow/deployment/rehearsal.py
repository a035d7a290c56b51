"""`fedmeadow partition`: a simulation's clients as site folders."""

import shutil
from pathlib import Path

import tomli_w

from fedmeadow.common.config.data_table import COLUMN_KEYS, Data
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.common.federation.pool import Pool
from fedmeadow.common.site_names import folder_name
from fedmeadow.common.storage import PARTIAL, write_text
from fedmeadow.common.tasks.registry import DEFAULT_TASK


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
            splits = {"train": holding.train, "test": holding.test}
            if len(holding.validation):
                splits["validation"] = holding.validation
            for place, (split, rows) in enumerate(splits.items()):
                # Two hospitals' patient 1 may be dealt to one client, and that is no leak.
                groups = pool.groups[rows] + place * len(pool.groups)
                file_of_split = staging / name / f"{split}.parquet"
                targets = pool.targets[rows]
                pool.pooled.write(file_of_split, rows, targets, groups if grouped else None)
            sizes[name] = len(holding.train)
    staging.rename(final)
    deployed = experiment.changed(
        data=_as_written(experiment.data, pool),
        partition=experiment.partition.changed(clients=len(sizes)),
    )
    write_text(file, tomli_w.dumps(deployed.to_tables()))
    return sizes


def _as_written(data: Data, pool: Pool) -> Data:
    """The sites' files have the usual columns and the new names of the classes."""
    data = data.changed(category_columns=[], number_columns=[])
    return pool.pooled.reading_written(data, pool.spec.classes).changed(
        **dict.fromkeys(COLUMN_KEYS, ""),
        task=data.task if pool.spec.task == DEFAULT_TASK else pool.spec.task,
        label_separator="",
        rename={},
        drop_columns=[],
        strict=False,  # the doubts are settled, and small images may have become equal
    )
