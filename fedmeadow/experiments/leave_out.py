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
from fedmeadow.common.models.spec import is_factory
from fedmeadow.common.site_names import check_separate_folders, folder_name
from fedmeadow.common.storage import Format, write_text
from fedmeadow.common.tasks.summary import ExternalScores
from fedmeadow.experiments.reuse import check_current
from fedmeadow.experiments.runner import Runner, complete, folder_of_runs
from fedmeadow.inference.evaluate import evaluate, open_model
from fedmeadow.server.job import Job, plan_job, stored_experiment
from fedmeadow.strategies.experiment import make_experiment

_FORMAT = Format("leave-out", 1)


def leave_out(
    runner: Runner,
    file: Path | None,
    overrides: Mapping[str, Any],
    only: Sequence[str],
    out: Path | None,
) -> list[dict[str, Any]]:
    """Do what `api.leave_out` describes."""
    folder = folder_of_runs(out, "Leaving out sites")
    jobs = _plan(file, overrides, only, folder)
    results = []
    with runner.launching() as launch:
        for number, (site, job) in enumerate(jobs.items(), start=1):
            runner.note(f"[{number}/{len(jobs)}] without {site}")
            summary = complete(job, launch)
            experiment = stored_experiment(job.folder)
            name = experiment.model.names[0]
            model, training = open_model(job.out, None, None, name if is_factory(name) else None)
            result = evaluate(model, experiment, site, "all", training)
            result["caveats"] = [*summary.caveats, *result["caveats"]]
            results.append({"name": site} | result)
    scores = list(map(ExternalScores.model_validate, results))
    files = table_files(leave_out_table(scores)) | {REPORT_FILE: leave_out_report(scores)}
    files["leave-out.json"] = json.dumps({"format": _FORMAT.version, "sites": results}) + "\n"
    for name, text in files.items():
        write_text(folder / name, text)
    runner.note(f"Wrote {folder / REPORT_FILE}, and its table beside it.")
    return results


def _plan(
    file: Path | None, overrides: Mapping[str, Any], only: Sequence[str], out: Path
) -> dict[str, Job]:
    """Return the checked jobs, by the site that each leaves out."""
    experiment = make_experiment(read_tables(file, overrides))
    sites = build_federation(experiment).pool.sites
    if not sites:
        raise InputError('To leave out each site in turn, set partition.scheme = "column".')
    if len(sites) < 2:
        raise InputError("The data has one site, so leaving it out leaves nothing to train on.")
    unknown = [site for site in only if site not in sites]
    if unknown:
        raise InputError(f"The data has no site '{unknown[0]}'. {suggest(unknown[0], sites)}")
    check_separate_folders(sites, out)
    jobs = {}
    for site in only or sites:
        settings = {**overrides, "partition.scheme": "column", "partition.leave-out": site}
        jobs[site] = plan_job(file, settings, out / f"without-{folder_name(site)}", resume=True)
        check_current(jobs[site])
    return jobs
