"""A real site reads its data, and describes itself."""

from fedmeadow import __version__
from fedmeadow.client.settings import SiteSettings
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.federation import Federation, build_site
from fedmeadow.common.device import pick_device, pick_precision
from fedmeadow.common.protocol.handshake import ClassCounts, SiteInfo
from fedmeadow.common.text import some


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
    )
    return info, federation


def in_words(info: SiteInfo, federation: Federation) -> str:
    counts, groups = count_holding(federation, info.name), federation.pool.groups
    by_class = (
        f"{name} {counts.train.get(label, 0):,}/{counts.test.get(label, 0):,}"
        for label, name in enumerate(info.classes)
    )
    split = "No group is named, so each example is split on its own."
    if (distinct := len(set(groups.tolist()))) < len(groups):
        split = f"No split divides any of its {distinct:,} groups."
    return (
        f"{info.samples:,} training examples of {len(info.classes)} classes "
        f"({some(info.classes, 10)}), {'colour' if info.channels > 1 else 'grey'}, about "
        f"{info.native_size} pixels, and {sum(counts.test.values()):,} test examples. "
        f"Training/test by class: {some(by_class, 20)}. {split} Device: {info.device}."
    )


def count_holding(federation: Federation, client: str) -> ClassCounts:
    own, labels = federation.holdings[client], federation.pool.labels
    return ClassCounts.of(labels, train=own.train, validation=own.validation, test=own.test)
