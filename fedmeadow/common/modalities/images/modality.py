"""Images as a modality: their settings, and the shape that sites agree on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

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
from fedmeadow.common.modalities.published.hub import (
    folder_of,
    is_hub_model,
    read_config,
    weights_digest,
)
from fedmeadow.common.modalities.settings import Normalisation, Settings, library_of
from fedmeadow.common.modalities.sources import Unlabelled
from fedmeadow.common.modalities.spec import InputSpec
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

if TYPE_CHECKING:
    from fedmeadow.common.modalities.inputs import Networks

_COLOUR = [0.5, 0.5, 0.5]  # as the mean and the deviation, it scales pixels as the default does
_RATES = {"lora": 3e-4, "all": 2e-5}  # of AdamW for a transformer, by `model.tune`
_OF_A_PROCESSOR = {"image-size", "resize", "crop-share", "interpolation"}


def _is_published(architecture: str) -> bool:
    return bool(library_of(architecture)) or is_hub_model(architecture)


def _trains_a_transformer(asked: Experiment, train: Mapping[str, Any]) -> bool:
    """Say whether it does, and leaves the optimiser open. SGD would ruin its features."""
    if train.get("optimiser") == "sgd" or train.keys() >= {"optimiser", "lr"}:
        return False
    name = asked.model.names[0]
    # Under a privacy budget, only the head trains by default.
    if asked.model.tune == "all" and is_hub_model(name) and not asked.privacy.epsilon:
        settings = read_config(name)
        return any(key.endswith("heads") for key in settings.get("vision_config", settings))
    return asked.model.tune == "lora"


def _keys_of_processor(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of [data] that prepare images as a model of the Hub does itself."""
    if given.get("data", {}).keys() >= _OF_A_PROCESSOR:
        return {}
    from fedmeadow.common.modalities.images.hub import HubModel  # loads PyTorch

    return HubModel(name).preparation().data_keys


class _ImageSettings(Settings):
    """The defaults of `Experiment` are those for images."""

    keys = (
        "data.image-size",
        "data.augment",
        "data.resize",
        "data.crop-share",
        "data.interpolation",
        "data.cache",
        "data.window",
        "model.lora-rank",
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
        return architecture in self.built_in or _is_published(architecture)

    def defaults(
        self, given: Mapping[str, Any], asked: Experiment, is_one_shot: Callable[[str], bool]
    ) -> dict[str, Any]:
        name = asked.model.names[0]
        tables: dict[str, Any] = {"model": {}, "train": {}}
        if is_hub_model(name) or (library_of(name) and asked.model.tune == "lora"):
            tables["model"]["pretrained"] = True
        if is_hub_model(name) and not isinstance(asked.model.pretrained, str):
            tables["data"] = {"kind": Images.name} | _keys_of_processor(name, given)
        if asked.model.tune == "lora":
            # A closed-form head may fit few examples so well that no gradient reaches the adapters.
            tables["model"]["head"] = "random"
            tables["train"]["batch-size"] = 16
        if _trains_a_transformer(asked, given.get("train", {})):
            tables["train"] |= {"optimiser": "adamw", "lr": _RATES[asked.model.tune]}
        return {key: table for key, table in tables.items() if table}

    def suits_stages(self, architecture: str) -> bool:
        # torchvision's models are exported as a state dict, which has no room for a wider head.
        is_exported = library_of(architecture) == "torchvision"
        return not (is_exported or architecture in self.fitted_from_sums)

    def check(self, experiment: Experiment) -> None:
        for name in experiment.model.names:
            check_size(name, experiment.data.image_size)
            takes_adapters = is_hub_model(name) or library_of(name) == "timm"
            if experiment.model.tune == "lora" and not takes_adapters:
                raise InputError(
                    f"model.tune = \"lora\" adapts a pre-trained transformer, and not '{name}'. "
                    "Name one of Hugging Face or timm, such as 'hf:facebook/dinov2-small'."
                )
        names = set(experiment.model.names)
        if len(names) > 1 and any(map(is_hub_model, names)):
            raise InputError("model.name: a model of Hugging Face must stand alone.")

    def check_start(self, model: Model) -> None:
        if is_hub_model(model.names[0]) and model.pretrained is True:
            folder_of(model.names[0])

    def start_digest(self, model: Model) -> str | None:
        is_brought = is_hub_model(model.names[0]) and model.pretrained is True
        return weights_digest(model.names[0]) if is_brought else None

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
        elif _is_published(model.names[0]):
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
    """Images of any size and depth."""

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
        needs_colour = any(
            library_of(name) == "torchvision" or is_hub_model(name) for name in model.names
        )
        native_size = max(form.native_size for form in forms.values())
        whites = {name: form.white for name, form in forms.items()}
        # A Normalize of the user's is the default, so that the model fits their own loader.
        normalisations = {(form.mean, form.std) for form in forms.values() if form.mean}
        mean, std = normalisations.pop() if len(normalisations) == 1 else ((0.5,), (0.5,))
        is_grey = not (has_colour or needs_colour or len(mean) > 1)
        return ImageSpec(
            channels=len(model.mean) or (1 if is_grey else 3),
            image_size=experiment.data.image_size or usual_size(model, native_size),
            mean=tuple(model.mean or mean),
            std=tuple(model.std or std),
            rendering=Rendering.chosen(experiment.data, whites),
            lora_rank=model.lora_rank if model.tune == "lora" else 0,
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
        name = experiment.model.names[0]
        if not is_hub_model(name):
            return spec
        from fedmeadow.common.modalities.images.hub import HubModel  # loads PyTorch

        return spec.model_copy(update={"hub_config": HubModel(name).config()})

    def networks(self, spec: ImageSpec) -> "Networks":
        from fedmeadow.common.modalities.images.inputs import ImageNetworks

        return ImageNetworks(spec)

    def read_unlabelled(
        self, name: str, spec: ImageSpec, data: Data, notices: Notices
    ) -> Unlabelled:
        source = CachedSource(name, labelled=False)
        decoded = source.decoded(spec.image_size, spec.channels, spec.rendering)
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
