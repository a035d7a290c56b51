"""A real site reads its data, and describes itself."""

import hmac
import secrets
from contextlib import suppress

from fedmeadow import __version__
from fedmeadow.client.leaving_out import without_sealed
from fedmeadow.client.site.journal import began_with_0_3, is_private_run_of_earlier_release
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site.site_log import site_log
from fedmeadow.client.state import PrivateState, own_files
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.device import pick_device, pick_precision
from fedmeadow.common.errors import InputError, PrivacyError
from fedmeadow.common.federation.declared import ask_for_keys, missing_keys, values_to_paste
from fedmeadow.common.federation.federation import Federation, build_site
from fedmeadow.common.federation.overview import account_of
from fedmeadow.common.federation.pool import Pool
from fedmeadow.common.models.spec import ModelSpec, task_of
from fedmeadow.common.protocol.handshake import ClassCounts, SiteInfo
from fedmeadow.common.storage import Format

_SITE_KEY = Format("site key", 1)


def is_declared(site: SiteSettings, experiment: Experiment, run: str) -> bool:
    """Return whether a budget covers the site's description, its size and its groups too.

    A run that an earlier release began has described the site already, and goes on as it began.
    """
    if not experiment.privacy.epsilon:
        return False
    return not (run and is_private_run_of_earlier_release(site.state_folder / run))


def read_site(
    site: SiteSettings, adopted: Experiment, spec: ModelSpec | None, run: str = ""
) -> Federation:
    """Return the site's data, split. Under a budget the splits are secret draws.

    In a split by class, or by a known seed, one example decides which of the others are trained on.
    """
    secret = hmac.digest(_own_key(site), b"splits", "sha256") if adopted.privacy.epsilon else b""
    declared = is_declared(site, adopted, run)
    # The site goes by its own record of the run, since the server could claim this of any.
    as_0_3 = bool(run) and began_with_0_3(site.state_folder / run)
    federation = build_site(adopted, site.name, spec, int.from_bytes(secret), declared, as_0_3)
    if spec:  # some caveats show only once the rows are read as the agreed model says
        for caveat in federation.caveats:
            site_log().note(caveat)
    return without_sealed(federation, adopted)


def describe_site(
    site: SiteSettings, experiment: Experiment, run: str = ""
) -> tuple[SiteInfo, Federation]:
    """Return what the site tells the server, and its data, which stays at the site.

    Every example is read, so that a bad one shows before any training.
    """
    adopted = site.adopt(experiment)
    declared = is_declared(site, adopted, run)
    if declared and missing_keys(adopted):
        _show_values(site, adopted)
    federation = read_site(site, adopted, None, run)
    pool = federation.pool
    device = pick_device(experiment.train.device)
    training = federation.holdings[site.name].train
    info = SiteInfo(
        name=site.name,
        version=__version__,
        classes=list(pool.spec.classes),
        samples=len(training),
        inputs=pool.pooled.site_report(training, experiment, site.min_count),
        limit=site.max_width,
        precision=pick_precision(experiment.train.precision, device),
        device=device.type,
        data_digest=pool.digest,
        arrangement=pool.arrangement,
        counts=count_holding(federation, site.name),
        grouped=pool.is_grouped,
        task=pool.spec.task,
        checks_peers=site.identity is not None,
    )
    if run and experiment.privacy.epsilon:
        _hold_to_run(site, experiment, run, pool)
    if declared:
        return _as_declared(info, site, run, pool.spec), federation
    if experiment.privacy.hides_clients:
        return _withheld(info, site), federation
    return info, federation


def _show_values(site: SiteSettings, adopted: Experiment) -> None:
    """Say in the site's own log what it could tell the operator. The server is refused anyway."""
    with suppress(InputError):
        pool = build_site(adopted, site.name, None).pool
        site_log().note(f"{ask_for_keys(adopted)} {values_to_paste(adopted, pool)}")


def _hold_to_run(site: SiteSettings, experiment: Experiment, run: str, pool: Pool) -> None:
    """Refuse to go on with other data, of which the server has no digest to check."""
    if not site.privacy_ledger(experiment, run).account().spent:
        return
    try:
        PrivateState(site.state_folder / run, site.name).hold_to(pool.digest, pool.arrangement)
    except InputError:
        raise PrivacyError("Its data has changed since this run began.") from None


def _as_declared(info: SiteInfo, site: SiteSettings, run: str, spec: ModelSpec) -> SiteInfo:
    """Return a description that is the same whichever examples the site holds.

    In place of a digest of the data stands one that shows whether the site still has its key.
    """
    declared = {
        "declared": True,
        "samples": None,
        "counts": None,
        "inputs": spec.inputs.as_report(),
        "grouped": False,
        "data_digest": hmac.digest(_own_key(site), f"run {run}".encode(), "sha256").hex(),
        "arrangement": "",
    }
    return info.model_copy(update=declared)


def _withheld(info: SiteInfo, site: SiteSettings) -> SiteInfo:
    """Under a key of the site's own, a digest shows that the data has changed, and nothing else."""
    key = _own_key(site)
    digests = {
        name: hmac.digest(key, getattr(info, name).encode(), "sha256").hex()
        for name in ("data_digest", "arrangement")
    }
    return info.model_copy(update=digests | {"samples": info.samples and None, "counts": None})


def _own_key(site: SiteSettings) -> bytes:
    with own_files(site.state_folder):
        file = site.state_folder / "site-key.safetensors"
        if not file.exists():
            _SITE_KEY.write(file, {}, {"key": secrets.token_hex()}, private=True)
        return bytes.fromhex(_SITE_KEY.read(file)[1]["key"])


def in_words(info: SiteInfo, federation: Federation) -> str:
    """Return a paragraph on a site's data and device, for its own user."""
    return f"{account_of(federation)} Device: {info.device}."


def count_holding(federation: Federation, client: str) -> ClassCounts:
    """Return a client's examples in each cell of its task, by split."""
    rows = federation.holdings[client]
    pool = federation.pool
    task = task_of(pool.spec)
    return ClassCounts.of(
        task, pool.labels, train=rows.train, validation=rows.validation, test=rows.test
    )
