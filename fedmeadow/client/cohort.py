"""A client's answers when its cohort is described. They need no model."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from fedmeadow.analysis.cohort.files import write_cohort
from fedmeadow.client.failures import said_in_full
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site.site_log import site_log
from fedmeadow.client.state import own_files
from fedmeadow.common.arrays import Arrays
from fedmeadow.common.cohort import questions
from fedmeadow.common.cohort.figures import Account, Cohort
from fedmeadow.common.cohort.gathering import (
    Gathered,
    gather_simulation,
    gather_site,
    introduce,
    roster_of,
)
from fedmeadow.common.cohort.outline import NAME, Outline
from fedmeadow.common.cohort.site_cohort import SiteCohort
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import ExperimentError
from fedmeadow.common.notices import Notice
from fedmeadow.common.privacy.modes import check_describable
from fedmeadow.common.privacy.set_union import UnionTable, count_by_length
from fedmeadow.common.protocol.handshake import Roster, RunSetup, SiteInfo
from fedmeadow.common.protocol.messages import QueryRequest, Request

_OTHERS = "the other sites"


def introduction(setup: RunSetup, site: SiteSettings | None) -> SiteInfo | Roster:
    """Return what a real site says of itself, or the roster of a simulation."""
    gathered = gathered_for(setup, site)
    experiment = _as_read(setup, site)
    infos = {name: introduce(cohort, experiment) for name, cohort in gathered.cohorts.items()}
    if site:
        for text in gathered.notices.texts():
            site_log().note(text)
        return infos[site.name].model_copy(update={"name": site.name})
    roster = roster_of(infos, experiment, gathered.are_sites)
    notes = map(Notice, gathered.notices.texts())
    return roster.model_copy(update={"notices": [*roster.notices, *notes]})


def answer(
    setup: RunSetup, site: SiteSettings | None, name: str, folder: Path, request: Request
) -> Arrays:
    """Answer one question. With the last, a real site writes its own page into its `folder`."""
    cohort = gathered_for(setup, site).cohorts[name]
    match request:
        case QueryRequest(question=questions.NAME_LENGTHS):
            return {"lengths": count_by_length(_names(cohort))}
        case QueryRequest(question=questions.NAMES):
            table = UnionTable.model_validate_json(questions.given_in(request))
            return {"names": table.encode(_names(cohort))}
        case QueryRequest(question=questions.FIGURES):
            outline = Outline.model_validate_json(questions.given_in(request))
            return cohort.account(outline).to_arrays()
        case QueryRequest(question=questions.DIFFERENCES):
            whole = Cohort.model_validate_json(questions.given_in(request))
            site_account = cohort.account(whole.outline)
            found = _differences(cohort, name, site_account, whole, _as_read(setup, site))
            if site:
                said = [text for texts in found for text in texts]
                _keep(whole.model_copy(update={"sites": {name: site_account}}), said, folder)
            return {"differs": np.array([bool(texts) for texts in found], np.float64)}
    raise ExperimentError("A description asks no such question.")


def gathered_for(setup: RunSetup, site: SiteSettings | None) -> Gathered:
    """Return the sites that this process holds. Each message is held to a site's terms anew."""
    with said_in_full():
        if site:
            site.check_privacy(setup.experiment)
        check_describable(setup.experiment.privacy)
    # Only a real site outlives a description, and may have other data at the next start.
    return gather(setup.start if site else "", _as_read(setup, site).model_dump_json(), site)


@lru_cache(maxsize=1)
def gather(_start: str, experiment_json: str, site: SiteSettings | None) -> Gathered:
    """Read the data once for all questions of one start."""
    experiment = Experiment.model_validate_json(experiment_json)
    if site:
        return gather_site(experiment, site.name, site.min_count)
    return gather_simulation(experiment)


def _as_read(setup: RunSetup, site: SiteSettings | None) -> Experiment:
    return site.adopt(setup.experiment) if site else setup.experiment


def _names(cohort: SiteCohort) -> list[str]:
    return [NAME.dump_json(name).decode() for name in cohort.names()]


def _differences(
    cohort: SiteCohort, name: str, site_account: Account, whole: Cohort, experiment: Experiment
) -> list[list[str]]:
    """Return, for each variable, how this site differs from all others together."""
    modality = cohort.pool.spec.modality
    own_arrays = site_account.to_arrays()
    rest = {key: total - own_arrays[key] for key, total in whole.overall.to_arrays().items()}
    accounts = {name: site_account, _OTHERS: Account.from_arrays(rest, whole.outline)}
    found = []
    for place, variable in enumerate(whole.outline.variables):
        profiles = {
            holder: account.figures[place].profile(variable, account.size.rows)
            for holder, account in accounts.items()
        }
        is_comparable = all(profile.known for profile in profiles.values())
        is_comparable = is_comparable and not site_account.figures[place].marks.other_type
        if is_comparable and not variable.is_target:
            found.append(modality.differences(profiles, experiment.data))
        else:
            found.append([])
    return found


def _keep(cohort: Cohort, disagreements: list[str], folder: Path) -> None:
    for text in disagreements:
        site_log().note(text)
    with own_files(folder):
        write_cohort(cohort.model_copy(update={"disagreements": disagreements}), folder)
