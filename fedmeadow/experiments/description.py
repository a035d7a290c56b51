"""`describe`: the first table of a study, from a simulation or from real sites."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedmeadow.analysis.cohort.cohort_page import omissions
from fedmeadow.analysis.cohort.draft import draft_columns, draft_text
from fedmeadow.analysis.cohort.files import DRAFT_FILE, cohort_records, write_cohort
from fedmeadow.common.cohort.figures import Cohort
from fedmeadow.common.errors import RunError
from fedmeadow.common.storage import check_empty, check_writable, write_text
from fedmeadow.deployment.reach import Sites
from fedmeadow.experiments.runner import Runner
from fedmeadow.server.cohort.survey import COHORT
from fedmeadow.server.events import Event, Report
from fedmeadow.server.job import plan_description

_USER = "A description"


def describe(
    file: Path | None,
    overrides: Mapping[str, Any],
    out: Path | None,
    sites: Sites,
    report: Report | None,
) -> dict[str, Any]:
    """Describe the cohort, write its three files, and return what they say."""
    results = []

    def hear(event: Event) -> None:
        if COHORT in event:
            results.append(Cohort.model_validate(event[COHORT]))
        elif report:
            report(event)

    # Nothing is trained, so a simulation gains nothing from Ray's workers.
    runner = Runner(hear, sites=sites) if sites.real else Runner(hear, "inline")
    job = plan_description(file, overrides, out)
    check_empty(job.out, _USER)
    if sites.real:  # they are not to answer in vain
        check_writable(job.out)
    with runner.launching() as launch:
        launch(job)
    if not results:
        raise RunError("The description ended without a result.")
    cohort = results[0]
    entries = draft_columns(cohort, job.experiment.data.columns)
    check_empty(job.out, _USER)  # again, since sites may take hours to join
    check_writable(job.out)
    write_text(job.out / DRAFT_FILE, draft_text(cohort, entries))
    write_cohort(cohort, job.out)
    return {
        "out": str(job.out),
        "sites": cohort.overall.size.sites,
        "patients": cohort.overall.size.patients,
        "rows": cohort.overall.size.rows,
        "disagreements": cohort.disagreements,
        "left_out": cohort.outline.left_out,
        "omissions": omissions(cohort),
        "table": cohort_records(cohort),
        "columns": entries,
    }
