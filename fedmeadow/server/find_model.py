"""Finding one of the models that a run released."""

from pathlib import Path

from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.models.weights_file import PERSONAL_FILE
from fedmeadow.common.site_names import folder_name
from fedmeadow.server.run_folder import RunFolder


def find_model(path: Path, client: str | None, width: float | None) -> Path:
    """Without a choice, `path` may also be a site's folder or a model file."""
    folder = RunFolder(path)
    summary = folder.completed_summary() if folder.config.is_file() else None
    if folder.config.is_file() and not summary and not folder.model.exists():
        raise InputError(f"The run in {path} has released no model yet. Finish it with --resume.")
    if client is None and width is None:
        return path
    if client is not None and width is not None:
        raise InputError("A personal model has its client's width. Choose a client or a width.")
    if not summary:
        raise InputError(f"To choose a client or a width, {path} must be a completed run's folder.")
    if client is None:
        files = {model["width"]: model["file"] for model in reversed(summary["models"])}
        if width not in files:
            known = ", ".join(f"{one:g}" for one in sorted(files))
            raise InputError(f"{path} has no model of width {width:g}. It has: {known}.")
        return path / str(files[width])
    if client not in (names := [one["name"] for one in summary["clients"]]):
        raise InputError(f"{path} has no client '{client}'. {suggest(client, names)}")
    if not (file := folder.clients / folder_name(client) / PERSONAL_FILE).exists():
        raise InputError(
            f"{path} holds no personal model of {client}. A real site keeps its own; in "
            "simulation the method must make one, as 'prior' and 'fedloge' do."
        )
    return file
