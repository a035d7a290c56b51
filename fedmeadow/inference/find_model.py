"""Finding and loading one of the models that a run released."""

import warnings
from pathlib import Path

from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.model_file import check_predicts, read_model
from fedmeadow.common.models.weights_file import PERSONAL_FILE
from fedmeadow.common.notices import tell
from fedmeadow.common.site_names import folder_name
from fedmeadow.server.store.run_folder import RunFolder


def load_model(
    path: Path, client: str | None, width: float | None, factory: str | None
) -> Classifier:
    """Do what `api.load_model` describes."""
    return read_model(find_model(path, client, width), factory)


def predicting_model(
    model: Classifier | str | Path,
    client: str | None = None,
    width: float | None = None,
    factory: str | None = None,
) -> Classifier:
    """Return a model, or the one at a path. Raise InputError if its head was never trained."""
    if isinstance(model, str | Path):
        with warnings.catch_warnings(action="ignore"):  # the error says the same
            return check_predicts(load_model(Path(model), client, width, factory))
    if (client, width, factory) != (None, None, None):
        raise InputError(
            "This model is loaded already. Give client, width and factory to load_model."
        )
    return check_predicts(model)


def find_model(path: Path, client: str | None, width: float | None) -> Path:
    """Return the model's file or folder. Without a choice, `path` may also be a site's folder."""
    folder = RunFolder(path).released()
    if folder.path != path:
        tell(f"The run in {path} is not complete, so the model comes from {folder.path}.")
    ended = folder.read_summary() if folder.config.is_file() else None
    summary = ended if ended and ended.status == "completed" else None
    if folder.config.is_file() and not summary and (ended or not folder.model.exists()):
        raise InputError(f"The run in {path} has released no model yet. Finish it with --resume.")
    if client is None and width is None:
        return folder.path
    if client is not None and width is not None:
        raise InputError("A personal model has its client's width. Choose a client or a width.")
    if not summary:
        raise InputError(f"To choose a client or a width, {path} must be a completed run's folder.")
    if client is None:
        files = {model.width: model.file for model in reversed(summary.models)}
        if width not in files:
            widths = ", ".join(f"{known:g}" for known in sorted(files))
            raise InputError(f"{path} has no model of width {width:g}. It has: {widths}.")
        return folder.path / files[width]
    names = [entry.name for entry in summary.clients]
    if client not in names:
        raise InputError(f"{path} has no client '{client}'. {suggest(client, names)}")
    file = folder.clients / folder_name(client) / PERSONAL_FILE
    if not file.exists():
        raise InputError(
            f"{path} holds no personal model of {client}. A real site keeps its own; in "
            "simulation the method must make one, as 'prior' and 'fedloge' do."
        )
    return file
