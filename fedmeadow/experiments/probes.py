"""The short run behind `diagnose`. It is an ordinary run, so any runtime will do."""

import json
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import tomli_w

from fedmeadow.analysis.advice import advise
from fedmeadow.analysis.page import REPORT_FILE
from fedmeadow.analysis.reports.diagnosis import diagnosis_report, make_diagnosis
from fedmeadow.common.config.settings import Experiment, flatten
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.models.spec import choose_spec
from fedmeadow.common.storage import check_empty, write_text
from fedmeadow.common.tasks.registry import DEFAULT_TASK
from fedmeadow.common.tasks.summary import Summary
from fedmeadow.strategies.defaults import careful_options
from fedmeadow.strategies.experiment import make_settings, open_keys, plain_method, with_choice

PROBE = "probe"
_VALIDATION = 0.1


def diagnose(
    tables: Mapping[str, Any], out: Path, run: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """`run` takes the probe's settings by dotted key."""
    experiment = make_settings(tables)
    if experiment.privacy.hides_clients:
        raise InputError(
            "diagnose reads each client's counts and updates, which [privacy] hides. Run it on "
            "data that is public, without that table."
        )
    if experiment.data.task not in ("auto", DEFAULT_TASK):
        raise InputError(
            "diagnose measures how the clients' classes differ, with one class an example, and "
            f'data.task is "{experiment.data.task}". Compare methods with `fedmeadow compare`.'
        )
    check_empty(out, "A diagnosis", ignored=(PROBE,))
    methods = [plain_method(experiment), "diagnostics", "lda"]
    if experiment.model.tune == "all" and _has_convolutions(experiment):
        methods.insert(1, "alignment")
    probe = short_run(tables, experiment, min(max(experiment.rounds // 8, 2), 10))
    probe |= {"method": "+".join(methods), "alignment.snapshots": 2}
    summary = Summary.model_validate(run(probe | flatten({"lda": careful_options(tables)})))

    from fedmeadow.strategies.components.heads.class_statistics import large_upload  # loads PyTorch

    found = summary.findings["diagnostics"]
    upload = large_upload(len(summary.classes), found["feature_count"])
    diagnosis = make_diagnosis(summary, advise(found, experiment, upload, open_keys(tables)))
    ready = with_choice(tables, diagnosis["recommended"], diagnosis["settings"])
    write_text(out / "experiment.toml", tomli_w.dumps(ready))
    write_text(out / REPORT_FILE, diagnosis_report(diagnosis))
    write_text(out / "diagnosis.json", json.dumps(diagnosis, indent=2) + "\n")
    return diagnosis


def short_run(tables: Mapping[str, Any], experiment: Experiment, rounds: int) -> dict[str, Any]:
    return flatten(tables) | {
        "rounds": rounds,
        "data.validation": experiment.data.validation or _VALIDATION,
        "train.schedule": "constant",
        "evaluate.every": 0,
        "evaluate.last": 1,
        # A probe releases nothing, so it is not finished as the experiment's model will be.
        "evaluate.calibrate": False,
        "evaluate.sensitivity": 0.0,
        "evaluate.select": "last",
        "evaluate.alone": False,
        "evaluate.sealed": experiment.evaluate.sealed and "always",
    }


def _has_convolutions(experiment: Experiment) -> bool:
    """The data is not known yet, so a model that needs its true shape counts as having none."""
    from fedmeadow.common.models.build import build_model
    from fedmeadow.strategies.algorithms.alignment import convolutions

    modality = modality_named(experiment.data.kind)
    if modality.name != "images":
        return False
    for channels, size in product((3, 1), (224, 64, 32, 28)):
        form = modality.report_type(native_size=size, channels=channels)
        try:
            spec = choose_spec(experiment, ["a", "b"], modality.name, {"guess": form})
            return bool(convolutions(build_model(spec)))
        except InputError:
            continue
    return False
