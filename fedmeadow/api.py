"""The Python API."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import flatten
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.storage import write_text
from fedmeadow.common.tasks.summary import ExternalScores, Summary
from fedmeadow.deployment.reach import DEFAULT_ADDRESS, Sites
from fedmeadow.experiments import probes, ranking
from fedmeadow.inference.find_model import check_released, find_model
from fedmeadow.launch.engines import launcher
from fedmeadow.launch.objects import named_objects
from fedmeadow.server.events import Report
from fedmeadow.server.job import Job, choose_folder, plan_job
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.strategies.experiment import make_experiment, make_settings

if TYPE_CHECKING:
    from torch import nn

    from fedmeadow.common.models.classifier import Classifier

__all__ = [
    "InputError",
    "RunError",
    "adapt",
    "compare",
    "diagnose",
    "evaluate",
    "export",
    "leave_out",
    "load_into",
    "load_model",
    "predict",
    "publish",
    "rank",
    "run",
    "serve",
    "status",
    "study",
]

Engine = Literal["ray", "inline"]


def run(
    experiment: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    engine: Engine = "ray",
    workers: int | None = None,
    ray_address: str | None = None,
    superlink: str | None = None,
    report: Report | None = None,
) -> dict[str, Any]:
    """Run an experiment file, changed by `overrides` (dotted keys), and return its summary.

    Raises InputError before any training, and RunError if a run that started cannot finish.
    `report` is called with each progress event. With `superlink`, a connection in your Flower
    config, the run goes there, and `out` is a folder on that machine.
    """
    if isinstance(experiment, Mapping):
        raise InputError("The first argument is a file. Give settings as run(None, {...}).")
    with launcher(engine, workers, ray_address, report or _ignore, not superlink) as launch:
        if superlink is None:
            with named_objects(overrides or {}, engine == "inline") as named:
                job = plan_job(_path(experiment), named, _path(out), resume)
                _complete(job, launch)
                return job.folder.summary_json()
    if engine != "ray" or workers or ray_address:
        raise InputError(
            "A SuperLink has its own nodes. Leave out --engine, --workers and --ray-address."
        )
    tables = read_tables(_path(experiment), overrides or {})
    wait = (make_settings if resume else make_experiment)(tables).faults.wait
    from fedmeadow.deployment.superlink.control import run_on_superlink

    return run_on_superlink(
        superlink, flatten(tables), str(out or ""), resume, wait, report or _ignore
    )


def serve(
    experiment: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    federation: str | Path | None = None,
    address: str = DEFAULT_ADDRESS,
    insecure: bool = False,
    report: Report | None = None,
) -> dict[str, Any]:
    """As `run`, with real sites that join at `address`. `federation` holds the credentials."""
    sites = Sites(None, _path(federation), address, insecure)
    sites.check(simulated=False)
    job = plan_job(_path(experiment), overrides or {}, _path(out), resume)
    _complete(job, partial(sites.launch, report=report or _ignore))
    return job.folder.summary_json()


def status(folder: str | Path) -> dict[str, Any]:
    """What the run in `folder` is doing. To tell a dead server from a slow one may take 6 s."""
    from fedmeadow.server.status import run_status

    return run_status(RunFolder(Path(folder)))


def compare(
    experiment: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    methods: Sequence[str],
    seeds: int = 1,
    vary: Mapping[str, Sequence[Any]] | None = None,
    score: str | None = None,
    out: str | Path | None = None,
    engine: Engine = "ray",
    workers: int | None = None,
    ray_address: str | None = None,
    superlink: str | None = None,
    federation: str | Path | None = None,
    address: str | None = None,
    insecure: bool = False,
    report: Report | None = None,
) -> list[dict[str, Any]]:
    """Run every method, varied value and seed, and return the rows of `out`/comparison.csv.

    What `out` already holds is reused, and its other rows follow the named ones. A run that fails
    is counted in its row's `failed`. Real sites are reached as by `diagnose`, and must stay.
    `out`/comparison.json names the winner by `score`, which by default is one that fits the data.
    Where `vary` names a setting, validation data is held out, and the choice is made on that.
    """
    from fedmeadow.experiments.comparison import plan_comparison, run_comparison
    from fedmeadow.experiments.comparison_table import check_rankable, write_comparison

    folder = choose_folder(_path(out))
    file = _path(experiment)
    sites = Sites(superlink, _path(federation), address, insecure)
    sites.check(simulated=bool(engine != "ray" or workers or ray_address))
    with launcher(engine, workers, ray_address, report or _ignore) as launch:
        rows = plan_comparison(
            file, overrides or {}, methods, seeds, vary or {}, folder, sites.real
        )
        check_rankable(score, rows[0].jobs[0].experiment.data.task)
        launch = partial(sites.launch, report=report or _ignore) if sites.real else launch
        run_comparison(rows, folder, launch, report or _ignore, sites.real)
    return write_comparison(folder, rows, report or _ignore, sites.real, score)


def leave_out(
    experiment: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    sites: Sequence[str] = (),
    out: str | Path | None = None,
    engine: Engine = "ray",
    workers: int | None = None,
    report: Report | None = None,
) -> list[dict[str, Any]]:
    """Train without each site in turn, or each of `sites`, and `evaluate` on all its examples.

    Each result has the site's `name`. What `out` already holds is reused.
    """
    from fedmeadow.experiments.comparison import check_current
    from fedmeadow.experiments.leave_out import plan_leaving_out, write_leaving_out
    from fedmeadow.inference.evaluate import evaluate_left_out

    folder = choose_folder(_path(out))
    tell = report or _ignore
    results = list[dict[str, Any]]()
    with launcher(engine, workers, None, tell) as launch:
        jobs = plan_leaving_out(_path(experiment), overrides or {}, sites, folder)
        for job in jobs.values():
            check_current(job)
        for site, job in jobs.items():
            tell({"event": "note", "text": f"[{len(results) + 1}/{len(jobs)}] without {site}"})
            _complete(job, launch)
            results.append({"name": site} | evaluate_left_out(job.folder))
    write_leaving_out(folder, results)
    tell({"event": "note", "text": f"Wrote {folder / 'report.html'}, and its table beside it."})
    return results


def diagnose(
    experiment: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    engine: Engine = "ray",
    workers: int | None = None,
    superlink: str | None = None,
    federation: str | Path | None = None,
    address: str | None = None,
    insecure: bool = False,
    report: Report | None = None,
) -> dict[str, Any]:
    """Probe a federation, and return `out`/diagnosis.json, whose `recommended` is a method.

    Real sites are reached through `superlink`, as by `run`, or with the arguments of `serve`.
    """
    folder = choose_folder(_path(out))
    served = bool(federation or insecure or address)
    if served and (superlink or workers or engine != "ray"):
        raise InputError("Sites that join need no --superlink, --engine or --workers.")

    def probe(settings: dict[str, Any]) -> dict[str, Any]:
        # On a SuperLink the probe's folder is on that machine, in the default place.
        place: dict[str, Any] = {} if superlink else {"out": folder / probes.PROBE, "resume": True}
        if served:
            reach: dict[str, Any] = {"address": address or DEFAULT_ADDRESS, "insecure": insecure}
            return serve(None, settings, federation=federation, report=report, **reach, **place)
        return run(
            None,
            settings,
            engine=engine,
            workers=workers,
            superlink=superlink,
            report=report,
            **place,
        )

    diagnosis = probes.diagnose(read_tables(_path(experiment), overrides or {}), folder, probe)
    text = f"Wrote {folder / 'report.html'}. Next: fedmeadow run {folder / 'experiment.toml'}"
    (report or _ignore)({"event": "note", "text": text})
    return diagnosis


def rank(
    experiment: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    candidates: Sequence[str | Path],
    rounds: int = 10,
    out: str | Path | None = None,
    engine: Engine = "ray",
    workers: int | None = None,
    report: Report | None = None,
) -> list[dict[str, Any]]:
    """Rank pre-trained starts by their misaligned filters, and return `out`/ranking.csv's rows.

    A candidate is "timm:NAME", "torchvision:NAME", a safetensors file or a run folder.
    """
    from fedmeadow.experiments.comparison import check_current
    from fedmeadow.experiments.comparison_table import write_csv

    folder = choose_folder(_path(out))
    tables = read_tables(_path(experiment), overrides or {})
    with launcher(engine, workers, None, report or _ignore) as launch:
        arms = ranking.plan_ranking(tables, list(map(str, candidates)), rounds, folder)
        for _, job in arms:
            check_current(job)
        rows = ranking.rank([(name, job, _complete(job, launch)) for name, job in arms])
    write_csv(folder / "ranking.csv", rows)
    return rows


def study(
    overrides: Mapping[str, Any] | None = None,
    *,
    draws: int = 10,
    out: str | Path | None = None,
    report: Report | None = None,
) -> list[dict[str, Any]]:
    """Sweep the two-layer CNN on signal and noise, and return the rows of `out`/study.json."""
    from fedmeadow.experiments.study import run_study

    def note(text: str) -> None:
        (report or _ignore)({"event": "note", "text": text})

    folder = choose_folder(_path(out))
    rows = run_study(folder, overrides or {}, draws, note)
    note(f"Wrote {folder / 'report.html'}, and study.json beside it.")
    return rows


def adapt(
    model: str | Path,
    data: str | Path,
    *,
    to: str | Path,
    overrides: Mapping[str, Any] | None = None,
    factory: str | None = None,
) -> dict[str, Any]:
    """Fit a released model's head to `data`, and write the personal model to the new file `to`.

    `overrides` may set `seed`, `train.*` and `personal.mask`. The scores returned, before and
    after, are on the data's test split, or None without one.
    """
    from fedmeadow.inference.adapt import adapt

    return adapt(Path(model), str(data), Path(to), overrides or {}, factory)


def load_model(
    path: str | Path,
    *,
    client: str | None = None,
    width: float | None = None,
    factory: str | None = None,
) -> "Classifier":
    """The model in a run folder, a client's folder or a model file, in evaluation mode.

    It maps (N, H, W, C) pixels from 0 to 255 to logits; `model.spec` has the class names and the
    image shape. A model from your own factory loads only if you name that factory. Of a run,
    `client` chooses a personal model, and `width` a narrower one.
    """
    from fedmeadow.common.models.model_file import read_model

    return read_model(find_model(Path(path), client, width), factory)


def load_into(module: "nn.Module", path: str | Path, *, client: str | None = None) -> "Classifier":
    """Put a model's weights into an object of the class that it was trained from.

    `module` then takes (N, C, H, W) floats, as in training. Returns what `load_model` would.
    """
    from fedmeadow.common.handed import hand_over_model
    from fedmeadow.inference.export_state import load_into

    model = _loaded(load_model(path, client=client, factory=hand_over_model(module)))
    load_into(module, model)
    return model


def predict(
    model: "Classifier | str | Path",
    images: str | Path | Sequence[str | Path],
    *,
    probabilities: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """`path`, `label` and `confidence` for image files, and for the images in folders.

    With `probabilities`, a row also has `p_CLASS` for each class. A model of a table or of texts
    takes files of rows, and each answer also has its `line`. `overrides` say how to read those.
    """
    from fedmeadow.common.notices import tell
    from fedmeadow.inference.predict import classify_files, find_images
    from fedmeadow.inference.predict_rows import classify_rows, reading_for

    paths = [images] if isinstance(images, str | Path) else images
    if not all(isinstance(path, str | Path) for path in paths):
        raise InputError("predict takes files. For arrays, call the model that load_model returns.")
    loaded = _loaded(model)
    given = list(map(Path, paths))
    data = reading_for(loaded, overrides or {})
    if loaded.spec.kind == "images":
        files, notes = find_images(given)
        rows = classify_files(loaded, files, probabilities)
    else:
        rows, notes = classify_rows(loaded, given, data, probabilities)
    for note in notes:
        tell(note)
    return list(rows)


def evaluate(
    model: "Classifier | str | Path",
    source: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    client: str | None = None,
    width: float | None = None,
    factory: str | None = None,
    site: str | None = None,
    split: str = "all",
    report_to: str | Path | None = None,
) -> dict[str, Any]:
    """A model's scores on labelled data, under the keys that they have in a run's summary.

    `client`, `width` and `factory` are as for `load_model`. `site` and `split = "test"` narrow the
    data, and `overrides` say how to read it. `report_to` is a new HTML file.
    """
    from fedmeadow.analysis.reports.evaluation_report import evaluation_report
    from fedmeadow.inference import evaluate as scoring

    if report_to is not None and Path(report_to).exists():
        raise InputError(f"{report_to} exists already. Choose another file.")
    settings = scoring.settings_for(str(source), overrides or {})
    if isinstance(model, str | Path):
        released = RunFolder(Path(model)).released().path
        loaded, training = scoring.open_model(released, client, width, factory)
    elif (client, width, factory) == (None, None, None):
        loaded = _loaded(model)
        training = scoring.Training()
    else:
        raise InputError(
            "This model is loaded already. Give client, width and factory to load_model."
        )
    result = scoring.evaluate(loaded, settings, site, split, training)
    if report_to is not None:
        write_text(Path(report_to), evaluation_report(ExternalScores.model_validate(result)))
    return result


def publish(
    run: str | Path,
    to: str | Path,
    *,
    external: Sequence[str | Path] = (),
    anonymous: bool = False,
) -> list[Path]:
    """Write a run's model card, tables and figures to the new folder `to`, and return the files.

    `external` are files with the JSON of `evaluate`. `anonymous` gives the sites numbers for names.
    """
    from fedmeadow.inference.publish import publish

    return publish(RunFolder(Path(run)).released(), Path(to), list(map(Path, external)), anonymous)


def export(model: "Classifier | str | Path", to: str | Path) -> None:
    """Write the new file `to`: ONNX, or as .safetensors a state dict for your own class."""
    from fedmeadow.inference.export import export_onnx
    from fedmeadow.inference.export_state import SUFFIX, export_state

    (export_state if Path(to).suffix == SUFFIX else export_onnx)(_loaded(model), Path(to))


def _loaded(model: "Classifier | str | Path") -> "Classifier":
    from fedmeadow.common.models.model_file import check_predicts

    return check_predicts(load_model(model) if isinstance(model, str | Path) else model)


def _complete(job: Job, launch: Callable[[Job], None]) -> Summary:
    summary = job.completed_summary() if job.resume else None
    if summary:
        check_released(job.folder, summary)
    if not summary or summary.undelivered:
        launch(job)
    summary = job.completed_summary()
    if summary is None:
        raise RunError(f"The run in {job.out} ended without a result.")
    return summary


def _path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path)


def _ignore(_event: object) -> None:
    pass
