"""A real site reads its data, and describes itself."""

from fedmeadow import __version__
from fedmeadow.client.settings import SiteSettings
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.account import account_of
from fedmeadow.common.data.federation import Federation, build_site
from fedmeadow.common.device import pick_device, pick_precision
from fedmeadow.common.protocol.handshake import ClassCounts, SiteInfo


def describe_site(site: SiteSettings, experiment: Experiment) -> tuple[SiteInfo, Federation]:
    """The second stays at the site. Every image is decoded, so a bad one shows now."""
    federation = build_site(site.adopt(experiment), site.name, None)
    pool, device = federation.pool, pick_device(experiment.train.device)
    info = SiteInfo(
        name=site.name,
        version=__version__,
        classes=list(pool.spec.classes),
        samples=len(federation.holdings[site.name].train),
        native_size=pool.native_size,
        channels=pool.spec.channels,
        limit=site.max_width,
        precision=pick_precision(experiment.train.precision, device),
        device=device.type,
        data_digest=pool.digest,
        arrangement=pool.arrangement,
        counts=count_holding(federation, site.name),
        white=pool.white,
        grouped=pool.is_grouped,
        multi_label=pool.spec.multi_label,
    )
    return info, federation


def in_words(info: SiteInfo, federation: Federation) -> str:
    return f"{account_of(federation)} Device: {info.device}."


def count_holding(federation: Federation, client: str) -> ClassCounts:
    own, labels = federation.holdings[client], federation.pool.labels
    return ClassCounts.of(labels, train=own.train, validation=own.validation, test=own.test)
