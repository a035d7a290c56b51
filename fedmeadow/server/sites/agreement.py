"""From what the sites say of themselves to one list of classes and one form of the inputs."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.classes import agree_on_classes, agree_on_task
from fedmeadow.common.modalities.kinds import check_kind
from fedmeadow.common.models.spec import choose_spec
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.notices import Notices, Severity
from fedmeadow.common.protocol.handshake import Roster, SiteInfo
from fedmeadow.common.text import some


def agree(infos: Mapping[str, SiteInfo], experiment: Experiment) -> Roster:
    infos = dict(sorted(infos.items()))
    kind = check_kind(experiment, {name: info.kind for name, info in infos.items()})
    several = agree_on_task({name: info.multi_label for name, info in infos.items()})
    held = {name: info.classes for name, info in infos.items()}
    classes, notes = agree_on_classes(held, experiment.data.classes, natural=True)
    if len(classes) < 2:
        raise InputError("The sites have one class between them; a classifier needs two or more.")
    forms = {name: info.inputs for name, info in infos.items()}
    spec = choose_spec(experiment, classes, kind, forms, several)
    reports = {name: info.inputs for name, info in infos.items() if info.samples != 0}
    said = Notices()
    spec = spec.with_inputs(spec.modality.agree(spec.inputs, experiment, reports, True, said))
    notes += spec.inputs.in_words() + said.texts(Severity.NOTE)
    loose = [name for name, info in infos.items() if not (info.grouped or info.declared)]
    if loose:
        notes.append(
            f"No groups, such as patients, at {some(loose)}: each example is split on its own."
        )
    twins = Counter(info.data_digest for info in infos.values())
    copies = [name for name, info in infos.items() if twins[info.data_digest] > 1]
    if copies:
        notes.append(
            f"These sites hold the same data as another, so it counts twice: {some(copies)}."
        )
    trusting = [name for name, info in infos.items() if not info.checks_peers]
    if trusting and experiment.privacy.secure:
        notes.append(
            f"Without certificates, {some(trusting)} cannot check their peers' keys. The secure "
            "sums hide them only from a server that follows the protocol."
        )
    declared = all(info.declared for info in infos.values())
    if experiment.privacy.hides_clients and not (declared or experiment.data.classes):
        notes.append("Each site has named the classes that it holds. data.classes avoids that.")
    labels = {class_key(name): label for label, name in enumerate(classes)}
    counts = {}
    for name, info in infos.items():
        places = [labels[class_key(held)] for held in info.classes]
        own = info.counts
        if own is not None:
            counts[name] = (
                own.among_findings(places, len(classes)) if several else own.renumbered(places)
            )
    precisions = {info.precision for info in infos.values()}
    digests = json.dumps({name: info.data_digest for name, info in infos.items()})
    return Roster(
        samples={name: info.samples for name, info in infos.items()},
        counts=counts,
        limits={name: info.limit for name, info in infos.items()},
        domains=["all"],
        homes={},
        model=spec,
        precision=precisions.pop() if len(precisions) == 1 else "auto",
        device=" and ".join(sorted({info.device for info in infos.values()})),
        data_digest=hashlib.sha256(digests.encode()).hexdigest(),
        arrangement="",  # each site's own is in its `SiteInfo`, to which it is held
        notes=notes,
        caveats=said.texts(Severity.CAVEAT),
        grouped=any(info.grouped for info in infos.values()),
        declared=declared,
    )
