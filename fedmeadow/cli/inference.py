"""The commands that use a finished run."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedmeadow import api
from fedmeadow.cli.results import format_adaptation
from fedmeadow.cli.shared import Factory, Overrides
from fedmeadow.cli.terminal import say, show, show_csv, show_lines
from fedmeadow.common.config.file import parse_overrides

if TYPE_CHECKING:
    from fedmeadow.common.models.classifier import Classifier

commands = typer.Typer()

Run = Annotated[Path, typer.Argument(help="A run folder, a site's folder, or a model file.")]
Client = Annotated[str | None, typer.Option(help="Take this client's personal model.")]
Width = Annotated[float | None, typer.Option(help="Take the sub-model of this width.")]


@commands.command()
def predict(
    run: Run,
    images: Annotated[
        list[Path],
        typer.Argument(metavar="FILES...", help="Images, files of rows, or folders of them."),
    ],
    client: Client = None,
    width: Width = None,
    factory: Factory = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column p_CLASS for each class.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Classify images, rows or texts. Prints CSV: path,label,confidence."""
    from fedmeadow.common.device import pick_device
    from fedmeadow.inference.predict import classify_files, find_images
    from fedmeadow.inference.predict_rows import classify_rows, reading_for

    model = _load(run, client, width, factory).to(pick_device("auto"))
    data = reading_for(model, parse_overrides(overrides or []))
    if model.spec.kind == "images":
        files, notes = find_images(images)
        rows = classify_files(model, files, probabilities)
        places = ["path"]
    else:
        (rows, notes) = classify_rows(model, images, data, probabilities)
        places = ["path", "line"]
    for note in notes:
        say(note)
    more = [f"p_{name}" for name in model.spec.classes if probabilities]
    show_csv([*places, "label", "confidence", *more])
    for row in rows:
        chances = (repr(row[key]) for key in more)  # rounded, sure answers would lose their order
        show_csv(
            [*(str(row[key]) for key in places), row["label"], f"{row['confidence']:.4f}", *chances]
        )


@commands.command()
def export(
    run: Run,
    to: Annotated[Path, typer.Option(metavar="FILE.onnx")],
    client: Client = None,
    width: Width = None,
    factory: Factory = None,
) -> None:
    """Write a model as ONNX, with its normalisation and feature transform inside.

    To FILE.safetensors, it writes a state dict for your own class instead.
    """
    model = _load(run, client, width, factory)
    api.export(model, to)
    if to.suffix == ".safetensors":
        show(
            f"{to} is a state dict for {model.spec.architecture}. Its metadata describes the input."
        )
        return
    side = model.spec.image_size
    channels = model.spec.channels
    takes = {
        "images": f"uint8 images of shape (N, {side}, {side}, {channels})",
        "table": "an input of shape (N,) for each column, by name: strings for categories, and "
        "otherwise float32, with NaN for a missing number",
        "text": "input_ids and attention_mask, int64 of shape (N, tokens). Its metadata "
        "has the tokenizer",
    }
    show(f"{to} takes {takes[model.spec.kind]}.")


@commands.command()
def report(run: Annotated[Path, typer.Argument(help="A run folder.")]) -> None:
    """Write a run's report.html again."""
    from fedmeadow.server.store.run_folder import RunFolder

    show(str(RunFolder(run).rewrite_report()))


@commands.command()
def adapt(
    model: Annotated[Path, typer.Argument(help="A run folder, or its model.safetensors.")],
    data: Annotated[str, typer.Argument(help="This site's data, as for data.source.")],
    to: Annotated[Path, typer.Option(help="The personal model file to write.")],
    overrides: Overrides = None,
    factory: Factory = None,
) -> None:
    """Fit a released model to the data of a client that joins after training."""
    settings = parse_overrides(overrides or [])
    result = api.adapt(model, data, to=to, overrides=settings, factory=factory)
    for note in result["notes"]:
        say(note)
    show_lines(format_adaptation(result, to))


def _load(run: Path, client: str | None, width: float | None, factory: str | None) -> "Classifier":
    from fedmeadow.common.models.model_file import check_predicts

    with warnings.catch_warnings(action="ignore"):  # the error says the same
        return check_predicts(api.load_model(run, client=client, width=width, factory=factory))
