"""A client's replies as dense arrays that add up, for `privacy.secure`. Each kind has its shapes,
its way there at a client, and its way back at the server.
"""

from collections.abc import Mapping

import numpy as np

from fedmeadow.common.arrays import Arrays, Layout, Role, Shapes, nest, unnest
from fedmeadow.common.privacy.secure_encoding import WIDE
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.common.protocol.messages import ReleaseReply
from fedmeadow.common.protocol.wire import SPLITS
from fedmeadow.common.tasks.base import Task
from fedmeadow.common.tasks.scoring import BY_DOMAIN
from fedmeadow.common.tasks.site_scores import personal_statistics, write_site_scores
from fedmeadow.common.training.plan import EFFECTIVE_STEPS, TRAIN_LOSS
from fedmeadow.strategies.contract.views import Reduction, Summed

CENSUS = "class counts"  # a question that no method asks, and that needs no model
# Of a query, and the examples of each class behind it.
ANSWER = f"{WIDE}answer/"
HELD = "held"
TRAINING_MEANS = (TRAIN_LOSS, EFFECTIVE_STEPS)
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


def score_shapes(task: Task, brief: bool) -> Shapes:
    """`brief` keeps only what the scores need, so that an update grows by next to nothing."""
    shape = task.scoring.statistic().to_dense(brief).shape
    return dict.fromkeys(SPLITS, shape) | {_LOSSES: (len(SPLITS),)}


def score_summands(task: Task, counts: Arrays, brief: bool) -> Arrays:
    """The domains are added up, since one may be a single client's."""
    scoring = task.scoring
    dense = {_LOSSES: np.array([counts[f"{split}/{BY_DOMAIN}"][:, -1].sum() for split in SPLITS])}
    for split in SPLITS:
        statistic = scoring.from_compact(counts[f"{split}/{scoring.statistic_name}"])
        dense[split] = statistic.to_dense(brief)
    return dense


def read_scores(task: Task, total: Arrays, brief: bool) -> Arrays:
    """Return the scores as one client with all the examples would have counted them."""
    counts: Arrays = {}
    for split, loss in zip(SPLITS, total[_LOSSES], strict=True):
        statistic = task.scoring.from_dense(total[split], brief)
        counts[f"{split}/{task.scoring.statistic_name}"] = statistic.to_compact()
        counts[f"{split}/{BY_DOMAIN}"] = np.array([[*statistic.terms(), loss]])
    return counts


def step_name(name: str) -> str:
    """Of the sums that answer one of `scores.questions`. The histograms are many, and small."""
    return name if name.endswith("histograms") else WIDE + name


def release_shapes(task: Task) -> Shapes:
    shape = task.scoring.statistic().to_dense(brief=False).shape
    return dict.fromkeys(SPLITS, shape) | _mean_shapes(_personal_means(task))


def release_summands(task: Task, reply: ReleaseReply) -> Arrays:
    statistics = personal_statistics(task, reply.scores)
    dense = {split: statistics[split].to_dense(brief=False) for split in SPLITS}
    return dense | _mean_summands(_personal_means(task), reply.metrics, 1)


def read_release(task: Task, total: Arrays) -> ReleaseReply:
    """Return the means over the clients, and the personal models' answers counted together."""
    means = _read_means(total)
    if not all(map(task.scores[0].allows, means.values())):
        raise ValueError(f"the {task.scores[0].title} is out of range")
    pooled = {split: task.scoring.from_dense(total[split], False) for split in SPLITS}
    return ReleaseReply(means, write_site_scores(task, pooled, {}))


def _personal_means(task: Task) -> tuple[str, ...]:
    key = task.scores[0].key
    return f"personal_{key}", f"personal_validation_{key}", f"personal_{key}_on_all"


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
