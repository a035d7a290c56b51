"""One pass over what a user's `data` function returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader

from fedmeadow.common.errors import InputError


def one_pass(data: Callable[[], Any]) -> Iterator[Any]:
    """Yield the batches of the loader that `data` returns. Raise InputError if there are none."""
    loader = data()
    _check_is_one_loader(loader)
    if isinstance(loader, Iterator) and data() is loader:
        raise InputError(
            "`data` returns the same iterator each time, which is empty after one pass. Make a "
            "new one in each call."
        )
    is_empty = True
    with ExitStack() as stack:
        if isinstance(loader, DataLoader) and loader.generator is not None:
            # The next pass then draws the same examples, and so does the user's next epoch.
            stack.callback(loader.generator.set_state, loader.generator.get_state())
        for batch in _without_repeats(loader):
            is_empty = False
            yield batch
    if is_empty:
        raise InputError(
            "`data` yields no batch. It must yield this node's training examples. Check the "
            "node's partition, and drop_last if it has fewer examples than a batch."
        )


def _check_is_one_loader(loader: object) -> None:
    entries = list(loader.values()) if isinstance(loader, Mapping) else loader
    if isinstance(entries, tuple | list) and any(isinstance(e, DataLoader) for e in entries):
        raise InputError(
            f"`data` returns a {type(loader).__name__} of loaders. Return only the one for "
            "training, as in data=lambda context: load_data(context)[0]."
        )
    if isinstance(loader, Mapping) or not isinstance(loader, Iterable):
        raise InputError(
            f"`data` must return batches, as a DataLoader has, and not {type(loader).__name__}."
        )


def _without_repeats(loader: Iterable[Any]) -> Iterable[Any]:
    """Return a loader whose sampler draws with replacement as one that draws each example once.

    Such a sampler repeats the rarest examples most, and one of them would pass for a whole class.
    A subclass may do more to its batches, so it is left as it is.
    """
    if type(loader) is not DataLoader or not getattr(loader.sampler, "replacement", False):
        return loader
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=list(dict.fromkeys(loader.sampler)),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )
