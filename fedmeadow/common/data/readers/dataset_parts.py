"""What PyTorch's data sets say of their examples, also through a Subset or a ConcatDataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import class_key

Origin = tuple[Any, int]  # a data set that is made of no others, and an example's place in it


def class_names(part: Any) -> list[str] | None:
    """Return the names that a data set gives to the numbers of its labels, if it has any."""
    while not hasattr(part, "classes") and hasattr(part, "dataset"):  # as in a Subset
        part = part.dataset
    return [str(name) for name in part.classes] if hasattr(part, "classes") else None


def origins_of(part: Any, count: int) -> list[Origin]:
    """Return where each of a data set's `count` examples comes from."""
    if hasattr(part, "cumulative_sizes") and not hasattr(part, "classes"):
        return [origin for inner in part.datasets for origin in origins_of(inner, len(inner))]
    if hasattr(part, "indices") and hasattr(part, "dataset") and not hasattr(part, "classes"):
        whole = origins_of(part.dataset, len(part.dataset))
        return [whole[int(place)] for place in part.indices]
    return [(part, place) for place in range(count)]


def path_of(origin: Origin) -> str:
    """Return an example's path if it is an ImageFolder's, and otherwise nothing."""
    part, place = origin
    if not (hasattr(part, "class_to_idx") and hasattr(part, "samples") and hasattr(part, "root")):
        return ""
    file = Path(part.samples[place][0])
    return (file.relative_to(part.root) if file.is_relative_to(part.root) else file).as_posix()


def matched_by_name(
    source: str, origins: Sequence[Origin], labels: Sequence[object]
) -> tuple[list[str], list[object]]:
    """Return the classes of all parts, and the labels as numbers among them."""
    parts = {id(part): part for part, _ in origins}
    named = {key: class_names(part) or [] for key, part in parts.items()}
    names: dict[str, str] = {}
    for classes in named.values():
        for name in classes:
            names.setdefault(class_key(name), name)
    places = {key: place for place, key in enumerate(names)}
    numbers = {key: [places[class_key(name)] for name in of_part] for key, of_part in named.items()}
    are_in_order = all(of_part == list(range(len(of_part))) for of_part in numbers.values())
    if are_in_order or len(set(map(tuple, numbers.values()))) == 1:
        return max(named.values(), key=len, default=[]), list(labels)
    renumbered: list[object] = []
    for (part, _), label in zip(origins, labels, strict=True):
        of_part = numbers[id(part)]
        if isinstance(label, int | float) and label in range(len(of_part)):
            renumbered.append(of_part[int(label)])
        else:
            raise InputError(
                f"The parts of {source} number their classes differently, and one has a label that "
                "its `classes` does not name. Give all parts the same `classes` and numbers."
            )
    return list(names.values()), renumbered
