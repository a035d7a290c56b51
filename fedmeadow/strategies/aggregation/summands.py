"""A client's replies as dense arrays that add up, for `privacy.secure`. Each kind has its shapes,
its way there at a client, and its way back at the server.
"""

from collections.abc import Mapping

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Shapes, nest, unnest
from fedmeadow.common.layout import Layout, Role
from fedmeadow.common.privacy.secure_encoding import WIDE
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.common.protocol.messages import ReleaseReply
from fedmeadow.common.protocol.wire import SPLITS
from fedmeadow.common.tasks.single_label import BY_DOMAIN, CONFUSION
from fedmeadow.common.tasks.statistics.site_scores import CONFUSION as PERSONAL_CONFUSION
from fedmeadow.common.training.plan import EFFECTIVE_STEPS, TRAIN_LOSS
from fedmeadow.strategies.contract.reducer import Reduction
from fedmeadow.strategies.contract.views import Summed

CENSUS = "class counts"  # a question that no method asks, and that needs no model
# Of a query, and the examples of each class behind it.
ANSWER = f"{WIDE}answer/"
HELD = "held"
TRAINING_MEANS = (TRAIN_LOSS, EFFECTIVE_STEPS)
PERSONAL_MEANS = ("personal_accuracy", "personal_validation_accuracy", "personal_accuracy_on_all")
_DELTA = "delta/"
_STATISTICS = "statistics/"
_MEAN = f"{WIDE}mean/"
_WEIGHTS = f"{WIDE}weights"
_LOSSES = f"{WIDE}losses"
_LARGEST_TERM = 1e12  # an overflowed loss is left out of the mean, as in a plain round


def update_shapes(model: Shapes, layout: Layout, statistics: Shapes) -> Shapes:
    delta = {_delta_name(name, layout): shape for name, shape in model.items()}
    return delta | nest(_STATISTICS, statistics) | {_WEIGHTS: (2,)} | _mean_shapes(TRAINING_MEANS)


def update_summands(own: Contribution) -> Arrays:
    """As in the plain mean, trainable arrays count by `weight` and the others by examples."""
    layout = own.delta.layout
    delta = {
        _delta_name(name, layout): (own.weight if layout[name] is Role.TRAINABLE else own.samples)
        * own.delta[name]
        for name in layout.unfrozen(own.delta.trained)
    }
    weights = {_WEIGHTS: np.array([own.weight, own.samples])}
    means = _mean_summands(TRAINING_MEANS, own.metrics, own.samples)
    return delta | nest(_STATISTICS, own.statistics) | weights | means


def read_update(total: Arrays, model: Shapes, layout: Layout) -> tuple[Reduction, Summed]:
    weight, samples = total[_WEIGHTS].tolist()
    if not (weight > 0 and samples >= 1):
        raise ValueError("its weights are not positive")
    delta = {
        name: total[_delta_name(name, layout)]
        / (weight if layout[name] is Role.TRAINABLE else samples)
        for name in model
    }
    summed = Summed(round(samples), weight, _read_means(total))
    return Reduction(delta, unnest(_STATISTICS, total)), summed


def score_shapes(cells: int, brief: bool) -> Shapes:
    """`brief` counts only right and wrong answers, so that an update grows by next to nothing."""
    return dict.fromkeys(SPLITS, (cells, 2 if brief else cells)) | {_LOSSES: (len(SPLITS),)}


def score_summands(counts: Arrays, cells: int, brief: bool) -> Arrays:
    """The domains are added up, since one may be a single client's."""
    losses = np.array([counts[f"{split}/{BY_DOMAIN}"][:, 2].sum() for split in SPLITS])
    dense = {split: _dense(counts[f"{split}/{CONFUSION}"], cells, brief) for split in SPLITS}
    return dense | {_LOSSES: losses}


def read_scores(total: Arrays, brief: bool) -> Arrays:
    """As one client with all the examples would have counted them."""
    counts: Arrays = {}
    for split, loss in zip(SPLITS, total[_LOSSES], strict=True):
        rows = _sparse(total[split])
        if brief:  # a wrong answer is put down to a neighbour, which for a finding is the true one
            true = rows[:, 0]
            cells = len(total[split])
            rows[:, 1] = np.where(rows[:, 1], np.where((true ^ 1) < cells, true ^ 1, 0), true)
        tally = [rows[:, 2].sum(), rows[rows[:, 0] == rows[:, 1], 2].sum(), loss]
        counts |= nest(f"{split}/", {CONFUSION: rows, BY_DOMAIN: np.array([tally])})
    return counts


def step_name(name: str) -> str:
    """Of the sums that answer one of `scores.questions`. The histograms are many, and small."""
    return name if name.endswith("histograms") else WIDE + name


def release_shapes(cells: int) -> Shapes:
    return dict.fromkeys(SPLITS, (cells, cells)) | _mean_shapes(PERSONAL_MEANS)


def release_summands(reply: ReleaseReply, cells: int) -> Arrays:
    dense = {split: _dense(reply.scores[PERSONAL_CONFUSION + split], cells) for split in SPLITS}
    return dense | _mean_summands(PERSONAL_MEANS, reply.metrics, 1)


def read_release(total: Arrays) -> ReleaseReply:
    """The means over the clients, and the personal models' answers counted together."""
    confusion = {PERSONAL_CONFUSION + split: _sparse(total[split]) for split in SPLITS}
    return ReleaseReply(_read_means(total), confusion)


def whole_counts(total: Array) -> Array:
    if (total < 0).any() or (total != np.rint(total)).any():
        raise ValueError("counts must be whole numbers, 0 or more")
    return total.astype(np.int64)


def _delta_name(name: str, layout: Layout) -> str:
    """A variance times the examples may be large, and there are few of them."""
    return (_DELTA if layout[name] is Role.TRAINABLE else WIDE + _DELTA) + name


def _mean_shapes(keys: tuple[str, ...]) -> Shapes:
    return {_MEAN + key: (2,) for key in keys}


def _mean_summands(keys: tuple[str, ...], numbers: Mapping[str, float], weight: int) -> Arrays:
    known = {key: own for key, own in numbers.items() if abs(own) * weight < _LARGEST_TERM}
    return {_MEAN + k: weight * np.array([known.get(k, 0.0), k in known]) for k in keys}


def _read_means(total: Arrays) -> dict[str, float]:
    return {
        key: float(own / weight) for key, (own, weight) in unnest(_MEAN, total).items() if weight
    }


def _dense(rows: Array, cells: int, brief: bool = False) -> Array:
    true, said, count = rows.T
    dense = np.zeros((cells, 2 if brief else cells))
    np.add.at(dense, (true, (said != true).astype(int) if brief else said), count)
    return dense


def _sparse(dense: Array) -> Array:
    counts = whole_counts(dense)
    return np.column_stack([*counts.nonzero(), counts[counts > 0]])
