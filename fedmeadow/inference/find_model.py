"""Finding one of the models that a run released."""

from pathlib import Path

from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.models.weights_file import MODEL_FORMAT, PERSONAL_FILE
from fedmeadow.common.notices import tell
from fedmeadow.common.site_names import folder_name
from fedmeadow.common.tasks.summary import Summary
from fedmeadow.server.store.run_folder import RunFolder


def find_model(path: Path, client: str | None, width: float | None) -> Path:
    """Without a choice, `path` may also be a site's folder or a model file."""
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
            known = ", ".join(f"{one:g}" for one in sorted(files))
            raise InputError(f"{path} has no model of width {width:g}. It has: {known}.")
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


def check_released(folder: RunFolder, summary: Summary) -> None:
    """A user may delete a completed run's models. A damaged one must not pass for done."""
    files = [folder.path / model.file for model in summary.models]
    for file in filter(Path.exists, [*files, *folder.clients.glob(f"*/{PERSONAL_FILE}")]):
        try:
            MODEL_FORMAT.read(file)
        except InputError as error:
            raise InputError(
                f"{error} Delete summary.json and resume, to release it anew."
            ) from None
