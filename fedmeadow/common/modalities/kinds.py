"""Which kind of data an experiment or a source has, and whether the settings fit it."""

from collections.abc import Mapping
from pathlib import Path

from fedmeadow.common.config.data_table import KINDS, Kind
from fedmeadow.common.config.settings import Experiment, flatten
from fedmeadow.common.config.upgrade import with_format_defaults
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.published.hub import kind_read_by
from fedmeadow.common.modalities.registry import (
    DEFAULT_KIND,
    check_takes,
    modalities,
    modalities_taking,
    modality_named,
)
from fedmeadow.common.text import some


def kind_of(source: str, reading: Reading) -> Kind:
    """Return a source's kind. What is no file of rows is images, whose readers name its fault."""
    if reading.data.kind != "auto":
        return reading.data.kind
    for modality in modalities():
        if modality.claims(source, reading.data):
            return modality.name

    # This loads Arrow.
    from fedmeadow.common.modalities.rows.which_files import row_files, split_of_rows

    root = Path(source)
    is_manifest = reading.first_format or reading.column("path") not in ("", NONE)
    as_0_3 = reading.data.as_0_3
    files = row_files(root, as_0_3) if root.is_absolute() and not is_manifest else []
    if not files:
        return DEFAULT_KIND
    sample = min(files, key=lambda file: split_of_rows(root, file, as_0_3) != "train")
    return next(found.name for found in modalities() if found.recognises(sample, reading))


def choose_kind(asked: Experiment, names_model: bool) -> Kind:
    """Return an experiment's kind: by its settings, and otherwise by its first source.

    Args:
        asked: What the user's tables say.
        names_model: Whether they set `model.name`.
    """
    data = asked.data
    if data.kind != "auto":
        return data.kind
    name = asked.model.names[0]
    takers = [taker.name for taker in modalities_taking(name)] if names_model else []
    if len(takers) == 1 and takers != [DEFAULT_KIND]:
        return takers[0]
    for modality in modalities():
        if modality.settings.are_implied(data):
            return modality.name
    source = data.sources[0]
    if len(takers) > 1:  # a model of the Hub, whose own files say what it reads
        read = kind_read_by(name)
        is_here = "source" in data.model_fields_set and not _is_missing(Path(source))
        if read or not is_here:  # a SuperLink may have files that this machine lacks
            return read or takers[-1]
    return kind_of(source, Reading(data, asked.format == 1))


def _is_missing(source: Path) -> bool:
    return source.is_absolute() and not source.exists()


def one_kind(kinds: Mapping[str, Kind]) -> Kind:
    """Return the kind that several sources or sites share, or raise InputError."""
    holders = {kind: [name for name in kinds if kinds[name] == kind] for kind in kinds.values()}
    if len(holders) > 1:
        held = "; ".join(f"{some(names)}: {KINDS[kind]}" for kind, names in holders.items())
        raise InputError(
            f"The data is not of one kind. It was read as follows. {held}. Where that is wrong, "
            "set data.kind."
        )
    return next(iter(holders))


def check_kind(experiment: Experiment, kinds: Mapping[str, Kind]) -> Kind:
    """Return the kind of these sources or sites, which must be the experiment's."""
    held = one_kind(kinds)
    asked = modality_named(experiment.data.kind).name
    if held != asked:
        raise InputError(
            f"The experiment is for {KINDS[asked]}, and the data of {some(kinds)} was read as "
            f'{KINDS[held]}. Set data.kind = "{held}" in the experiment, or tell a site what it '
            f"holds with --set data.kind={asked}."
        )
    return held


def check_fits_kind(experiment: Experiment) -> None:
    """Raise InputError if a model or a key of the experiment is not for its kind of data."""
    modality = modality_named(experiment.data.kind)
    for name in experiment.model.names:
        check_takes(name, modality)
    if experiment.data.kind != "auto":  # until then, the sites may yet say what they hold
        _check_keys(experiment, modality.name)
    modality.settings.check(experiment)


def _check_keys(experiment: Experiment, kind: Kind) -> None:
    asked = experiment.to_flat()
    usual = Experiment().to_flat()
    # A config.toml of format 2 has that format's defaults written out, whatever its kind of data.
    earlier = usual | flatten(with_format_defaults({"format": 2}))
    own_keys = modality_named(kind).settings.keys
    for other in modalities():
        for key in other.settings.keys:
            if key not in own_keys and asked[key] not in (usual[key], earlier[key]):
                raise InputError(
                    f"{key} is for {KINDS[other.name]}, and this is for {KINDS[kind]}."
                )
