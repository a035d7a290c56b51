"""Leaves out each site in turn: an ordinary run without it, and then a test on it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedmeadow.analysis.page import REPORT_FILE
from fedmeadow.analysis.reports.evaluation_report import leave_out_report, leave_out_table
from fedmeadow.analysis.table_files import table_files
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.common.site_names import check_separate_folders, folder_name
from fedmeadow.common.storage import Format, write_text
from fedmeadow.common.tasks.summary import ExternalScores
from fedmeadow.server.job import Job, plan_job
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.strategies.experiment import make_experiment

_FORMAT = Format("leave-out", 1)


def plan_leaving_out(
    file: Path | None, overrides: Mapping[str, Any], only: Sequence[str], out: Path
) -> dict[str, Job]:
    """By the site that each run leaves out."""
    experiment = make_experiment(read_tables(file, overrides))
    if experiment.partition.scheme != "column":
        raise InputError('To leave out each site in turn, set partition.scheme = "column".')
    if out.is_file() or RunFolder(out).config.exists():
        raise InputError(f"{out} is a file or a single run. These runs need their own folder.")
    sites = build_federation(experiment).pool.sites
    if len(sites) < 2:
        raise InputError("The data has one site, so leaving it out leaves nothing to train on.")
    for site in (site for site in only if site not in sites):
        raise InputError(f"The data has no site '{site}'. {suggest(site, sites)}")
    check_separate_folders(sites, out)
    return {
        site: plan_job(
            file,
            {**overrides, "partition.leave-out": site},
            out / f"without-{folder_name(site)}",
            True,
        )
        for site in only or sites
    }


def write_leaving_out(out: Path, results: Sequence[Mapping[str, Any]]) -> None:
    scores = list(map(ExternalScores.model_validate, results))
    files = table_files(leave_out_table(scores)) | {REPORT_FILE: leave_out_report(scores)}
    files["leave-out.json"] = json.dumps({"format": _FORMAT.version, "sites": results}) + "\n"
    for name, text in files.items():
        write_text(out / name, text)
