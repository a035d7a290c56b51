"""Images as a modality: their settings, and the shape that sites agree on."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from fedmeadow.common.config.data_table import TABLES, Data
from fedmeadow.common.config.settings import Experiment, Model
from fedmeadow.common.data.images.rendering import Rendering
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.base import Answer, Answering, Modality
from fedmeadow.common.modalities.images.layout import lists_images, site_folders
from fedmeadow.common.modalities.images.pooled import PooledImages
from fedmeadow.common.modalities.images.prediction import answer_files, find_images
from fedmeadow.common.modalities.images.source import CachedSource
from fedmeadow.common.modalities.images.spec import (
    SIZES,
    ImageReport,
    ImageSpec,
    check_size,
    usual_size,
)
from fedmeadow.common.modalities.settings import Normalisation, Settings, library_of, refusal
from fedmeadow.common.modalities.sources import Unlabelled
from fedmeadow.common.modalities.spec import InputSpec
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

if TYPE_CHECKING:
    from fedmeadow.common.modalities.inputs import Networks

_COLOUR = [0.5, 0.5, 0.5]  # as the mean and the deviation, it scales pixels as the default does


class _ImageSettings(Settings):
    """The defaults of `Experiment` are those for images."""

    keys = (
        "data.image-size",
        "data.augment",
        "data.resize",
        "data.window",
        "model.mean",
        "model.std",
    )
    built_in = tuple(SIZES)
    sliceable = tuple(name for name in SIZES if name not in ("mobilenetv2", "patchnet"))
    batch_normed = tuple(name for name in SIZES if name not in ("cnn", "patchnet"))
    fitted_from_sums: ClassVar = {"patchnet": "patches"}
    closed_form_model = "patchnet"
    models_in_words = "cnn, resnet18 or the like"
    takes_pretrained = True

    def takes(self, architecture: str) -> bool:
        return architecture in self.built_in or bool(library_of(architecture))

    def suits_stages(self, architecture: str) -> bool:
        # torchvision's models are exported as a state dict, which has no room for a wider head.
        is_exported = library_of(architecture) == "torchvision"
        return not (is_exported or architecture in self.fitted_from_sums)

    def check(self, experiment: Experiment) -> None:
        for name in experiment.model.names:
            check_size(name, experiment.data.image_size)
        if experiment.model.tune == "lora":
            raise refusal('model.tune = "lora" adapts a text encoder')

    def for_weights(
        self, experiment: Experiment, stored: InputSpec | None, named: Normalisation
    ) -> Experiment:
        model = experiment.model
        data = experiment.data
        mean, std = named
        if isinstance(stored, ImageSpec):
            mean = list(stored.mean) * (stored.channels // len(stored.mean))
            std = list(stored.std) * (stored.channels // len(stored.std))
            data = data.changed(image_size=data.image_size or stored.image_size)
        elif library_of(model.names[0]):
            from fedmeadow.common.modalities.images.libraries import library_model  # loads PyTorch

            mean, std = library_model(model.names[0]).normalisation()
        if not model.mean:
            model = model.changed(mean=mean, std=std)
        return experiment.changed(data=data, model=model)

    def start_notes(self, model: Model) -> list[str]:
        if model.mean or not model.pretrained:
            return []
        return [
            "Pixels are scaled to [-1, 1]. If the pre-trained weights expect otherwise, set "
            "model.mean and model.std."
        ]

    def undeclared(self, data: Data) -> list[str]:
        return [] if data.image_size else ["data.image-size"]

    def as_declared(self, experiment: Experiment) -> Experiment:
        if experiment.model.mean:
            return experiment
        # Colour loses nothing of a grey image.
        return experiment.changed(model=experiment.model.changed(mean=_COLOUR, std=_COLOUR))

    def budget_notes(self, experiment: Experiment) -> list[str]:
        if experiment.model.mean:
            return []
        return [
            "With privacy.epsilon, images are read as colour. If all are grey, set "
            "model.mean = [0.5] and model.std = [0.5]."
        ]


class Images(Modality[ImageSpec, ImageReport]):
    """Images of any size and depth, which are decoded once into a cache."""

    name = "images"
    noun = "images"
    settings = _ImageSettings()
    spec_type = ImageSpec
    report_type = ImageReport
    pooled_type = PooledImages
    places = ("path",)
    copies_are_faults = True
    sites_draw_apart = False

    def recognises(self, file: Path, reading: Reading) -> bool:
        return lists_images(file, reading)

    def site_sources(self, root: Path, reading: Reading, notices: Notices) -> list[Path]:
        return site_folders(root, reading, notices)

    def open(self, name: str, reading: Reading) -> CachedSource:
        if name in TABLES:
            raise InputError(f"{name} is a table, and holds no images.")
        return CachedSource(name, reading=reading)

    def choose_spec(self, experiment: Experiment, forms: Mapping[str, ImageReport]) -> ImageSpec:
        model = experiment.model
        has_colour = any(form.channels > 1 for form in forms.values())
        needs_colour = any(library_of(name) == "torchvision" for name in model.names)
        native_size = max(form.native_size for form in forms.values())
        whites = {name: form.white for name, form in forms.items()}
        return ImageSpec(
            channels=len(model.mean) or (3 if has_colour or needs_colour else 1),
            image_size=experiment.data.image_size or usual_size(model, native_size),
            mean=tuple(model.mean or [0.5]),
            std=tuple(model.std or [0.5]),
            rendering=Rendering.chosen(experiment.data, whites),
        )

    def agree(
        self,
        spec: ImageSpec,
        experiment: Experiment,
        reports: Mapping[str, ImageReport],
        has_sites: bool,
        notices: Notices,
    ) -> ImageSpec:
        spec.note_losses(reports.values(), notices)
        grey = [site for site, report in reports.items() if report.channels < spec.channels]
        if grey:
            notices.note(f"The grey images of {some(grey)} are read as colour, like the others'.")
        sizes = {site: report.native_size for site, report in reports.items()}
        largest = max(sizes.values(), default=0)
        small = [f"{site} ({size})" for site, size in sizes.items() if size < largest]
        if small:
            notices.note(
                f"Images are smaller than the others' {largest} pixels at {some(small)}. All are "
                f"scaled to {spec.image_size}."
            )
        return spec

    def networks(self, spec: ImageSpec) -> "Networks":
        from fedmeadow.common.modalities.images.inputs import ImageNetworks

        return ImageNetworks(spec)

    def read_unlabelled(
        self, name: str, spec: ImageSpec, data: Data, notices: Notices
    ) -> Unlabelled:
        decoded = CachedSource(name, labelled=False).stored(spec)
        notices.note(*decoded.notes)
        return Unlabelled(lambda: decoded.images, decoded.digest)

    def check_unlabelled(self, name: str, notices: Notices) -> None:
        notices.extend(CachedSource(name, labelled=False).as_found.notices)

    def predict(
        self,
        paths: Sequence[Path],
        spec: ImageSpec,
        data: Data,
        answer: Answering,
        notices: Notices,
    ) -> Iterator[Answer]:
        return answer_files(find_images(paths, notices), spec, answer, notices)
