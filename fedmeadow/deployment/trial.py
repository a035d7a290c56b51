"""`fedmeadow check`: a site's steps before round 1, taken at the site alone. Nothing is sent."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site.site_log import SiteLog, logging_to
from fedmeadow.client.site_info import describe_site, in_words, read_site
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import ColumnError, InputError
from fedmeadow.common.federation.federation import Federation
from fedmeadow.common.modalities.kinds import check_kind
from fedmeadow.common.models.model_file import read_model
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.notices import Notices
from fedmeadow.common.protocol.handshake import SiteInfo
from fedmeadow.deployment.connection import Say
from fedmeadow.strategies.experiment import make_experiment


def check_against(site: SiteSettings, file: Path | None, model: Path | None, say: Say) -> str:
    """Try a site's data against an experiment's file, a stored model, or both.

    It says what is doubtful, and returns what was understood.
    """
    spec = read_model(model, site.factories or None).spec if model else None
    info, federation = _try(site, _experiment(file, site, spec), spec, say)
    for note in (*federation.caveats, *federation.notes):
        say(note)
    return in_words(info, federation)


def _experiment(file: Path | None, site: SiteSettings, model: ModelSpec | None) -> Experiment:
    """Return the experiment of a file, or the plainest one that has this model."""
    tables = read_tables(file, {})
    data = tables.setdefault("data", {})
    if isinstance(data, dict) and "source" in data:
        data["source"] = site.data  # the operator's own need not exist here
    if isinstance(data, dict) and model:
        data.setdefault("kind", model.kind)
    return make_experiment(tables)


def _try(
    site: SiteSettings, experiment: Experiment, model: ModelSpec | None, say: Say
) -> tuple[SiteInfo, Federation]:
    """Read the site's data as a run of the experiment would, and refuse what that would.

    Args:
        site: The site, whose state is not touched.
        experiment: As the server would send it.
        model: An earlier model, which stands in for what the other sites hold.
        say: Is told what only the site's own log would show.
    """
    with TemporaryDirectory() as state, logging_to(SiteLog(say, say)):
        site = site.changed(state=state)
        site.check_experiment(experiment)
        info, federation = describe_site(site, experiment)
        check_kind(experiment, {site.name: info.kind})
        federation.pool.pooled.check_named(site.adopt(Experiment()).data)
        notices = Notices(federation.notices)
        alone = _agreed_alone(info, federation.pool.spec, experiment, notices)
        spec = model or alone
        if spec is None:
            return info, replace(federation, notices=notices)
        with logging_to(SiteLog(lambda _: None)):  # the caller shows these with the rest
            federation = read_site(site, site.adopt(experiment), spec)
    notices.extend(federation.notices)
    if model:
        pool = federation.pool
        pool.pooled.note_unfamiliar(np.arange(len(pool.labels)), notices)
    return info, replace(federation, notices=notices)


def _agreed_alone(
    info: SiteInfo, spec: ModelSpec, experiment: Experiment, notices: Notices
) -> ModelSpec | None:
    """Return the model that a server would make of this site's report, if that is enough."""
    alone = Notices()
    try:
        inputs = spec.modality.agree(spec.inputs, experiment, {info.name: info.inputs}, True, alone)
    except ColumnError:
        raise
    except InputError as error:  # too few rows here, which the other sites make up for
        notices.note(f"With this site alone: {error}")
        return None
    notices.extend(alone, prefix="With this site alone: ")
    return spec.with_inputs(inputs)
