"""A client that joins after training fits the released head to its own data, all by itself."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedmeadow.client.scoring.scorer import judge
from fedmeadow.client.site.site_reading import check_reading_keys
from fedmeadow.common.arrays import Array, nest
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.file import anchor_source, read_tables
from fedmeadow.common.config.settings import Personal, Train, validate
from fedmeadow.common.config.table import Table
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.device import pick_device, using_threads
from fedmeadow.common.errors import InputError, RunError, suggest
from fedmeadow.common.federation.pool import open_source
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples, load_examples
from fedmeadow.common.models.model_file import model_file_in, read_model, save_model
from fedmeadow.common.models.modes import has_blank_norms
from fedmeadow.common.models.outputs import check_inputs
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.training.plan import Plan
from fedmeadow.inference.predict import check_outputs, masked_classes
from fedmeadow.inference.training import read_as_trained, training_of
from fedmeadow.strategies.components.heads.head_tools import NEW_CLIENT_EPOCHS, train_head
from fedmeadow.strategies.components.static_norm import use_own_statistics
from fedmeadow.strategies.contract.views import Local


def adapt(
    released: Path, data: str, to: Path, overrides: Mapping[str, Any], factory: str | None
) -> dict[str, Any]:
    """Do what `api.adapt` describes."""
    if to.exists():
        raise InputError(f"{to} exists already. Choose another file.")
    settings = validate(
        _Settings, read_tables(None, {"train.epochs": NEW_CLIENT_EPOCHS, **overrides})
    )
    check_reading_keys(overrides)
    if settings.train.steps or settings.train.loss:
        raise InputError(
            "adapt trains the head for train.epochs on the task's loss, so it takes neither "
            "train.steps nor train.loss."
        )
    source = anchor_source(data, Path.cwd())
    device = pick_device(settings.train.device)
    model = read_model(released, factory).to(device)
    notices = Notices()
    train, test = read_as_trained(
        lambda keys: _load(source, model.spec, device, keys, notices),
        settings.data,
        training_of(released, model_file_in(released)),
        model.spec.classes,
    )
    if not len(train):
        raise InputError(f"{source} holds no training examples.")
    if model.decision.has_threshold:
        notices.note("The adapted model has a new head, and so no threshold.")

    with using_threads(settings.train.threads):
        check_inputs(model, train.inputs, settings.data)
        if not model.head_trained and has_blank_norms(model.arrays()):  # as `fedbn` leaves them
            plan = Plan(settings.train, settings.seed)
            use_own_statistics(Local(model, train, plan, len(model.spec.classes)))
            notices.note("The model's BatchNorm statistics are fitted to this client's data.")
        with torch.no_grad():
            check_outputs(model.classify(model.extract(train[:1].inputs)), [source])
        before = judge(model, test, model.decision)
        decision = _fit_head(model, train, settings)
        after = judge(model, test)
    save_model(to, model.spec, model.arrays(), decision=decision)
    scoring = model.task.scoring
    lead = scoring.lead(np.bincount(model.task.cells_of(before.labels)))
    return {
        "samples": len(train),
        "task": model.task.name,
        "score": lead if lead in model.task.running else model.task.running[0],
        **scoring.statistic(before).scores(),
        **nest("personal_", scoring.statistic(after).scores()),
        "notes": [*notices.texts(), *masked_classes(model)],
    }


class _Settings(Table):
    seed: int = 0
    data: Data = Data()
    train: Train = Train()
    personal: Personal = Personal()


def _fit_head(model: Classifier, examples: Examples, settings: _Settings) -> Decision:
    """Train the head in place, and return its decision.

    Where the site's classes are unequal, a balanced head stays so, and its probabilities follow
    the site's own mix. A class stays masked only if this site lacks it too.
    """
    plan = Plan(settings.train, settings.seed, criterion=model.task.criterion)
    local = Local(model, examples, plan, len(model.spec.classes))
    decision = model.task.own_decision(model.decision, examples.labels, np.zeros(0))
    offset = torch.tensor(decision.shifts, device=examples.device) if decision.shifts else None
    earlier_offset = model.offset
    model.offset = None
    if not train_head(local, settings.train.epochs, offset).loss.isfinite():
        raise RunError("Fitting the head diverged. Lower train.lr.")
    held = model.task.held_outputs(examples.labels)
    if held is None:
        return decision
    if settings.personal.masks(is_site=True):
        model.mask(held)
    elif earlier_offset is not None:
        model.mask(held | earlier_offset.isfinite())
    return decision


def _load(
    name: str, spec: ModelSpec, device: torch.device, data: Data, notices: Notices
) -> tuple[Examples, Examples]:
    """Return the site's training and test examples. Labels follow the model's class names."""
    source = open_source(name, Reading(data.without_inference(), keeps_classes=True), spec)
    index = source.index
    targets = index.targets[index.part()]
    known = set(map(class_key, spec.classes))
    for held, count in zip(targets.names, targets.counts(), strict=True):
        if count and class_key(held) not in known:
            raise InputError(
                f"{name} has the class '{held}', which the model does not know. "
                + suggest(held, spec.classes)
            )
    decoded = source.stored(spec.inputs)

    def read(rows: Array) -> Array:
        return decoded.take(rows, spec.inputs)

    labels = targets.among(spec.classes).values
    splits = np.split(np.arange(len(labels)), [index.train_count])
    train, test = (load_examples(read, rows, labels[rows], device) for rows in splits)
    notices.extend(index.notices)
    notices.note(*decoded.notes)
    decoded.note_unfamiliar(name, splits[0], spec.inputs, notices)
    spec.inputs.note_losses([source.form], notices)
    return train, test
