"""The method `ccvr`."""

from typing import Literal, cast

import torch
from pydantic import Field
from torch import Tensor
from torch.linalg import LinAlgError  # type: ignore[attr-defined]

from fedmeadow.common.arrays import Arrays, nest
from fedmeadow.common.config.settings import Train
from fedmeadow.common.models.classifier import HEAD, Classifier, to_arrays
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.models.heads import head_for
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import Plan
from fedmeadow.strategies.components.heads.class_statistics import (
    HeadFromStatistics,
    Moments,
    Pooled,
    StatisticsOptions,
)
from fedmeadow.strategies.contract.declaration import Declaration

# By default the classes share this many, so that the cost does not grow with their number.
VIRTUAL_FEATURES = 100_000
_RIDGE = 1e-6  # of the largest variance


def draw_gaussian(
    mean: Tensor, covariance: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """Return `count` draws of a Gaussian, whose covariance is a matrix or only its diagonal."""
    noise = torch.randn(count, len(mean), dtype=mean.dtype, generator=generator)
    if covariance.ndim == 1:
        return mean + noise * covariance.clamp(min=0).sqrt()
    try:  # dead units and small classes make covariances singular, which Cholesky refuses
        values, vectors = torch.linalg.eigh(covariance)
    except LinAlgError:  # LAPACK may not converge on many equal eigenvalues
        ridge = _RIDGE * covariance.diagonal().max().clamp(min=_RIDGE)
        factor = torch.linalg.cholesky(covariance + ridge * torch.eye(len(mean)))
        return cast(Tensor, mean + noise @ factor.T)
    return cast(Tensor, mean + (noise * values.clamp(min=0).sqrt()) @ vectors.T)


def virtual_features(pooled: Pooled, count: int, seed: int) -> Examples:
    """Return `count` draws of each reported class, labelled by its place among those."""
    generator = torch.Generator().manual_seed(seed)
    means = pooled.means
    draws = [
        draw_gaussian(means[label], pooled.covariance(label), count, generator).float()
        for label in pooled.present
    ]
    return Examples(torch.cat(draws), torch.arange(len(draws)).repeat_interleave(count))


class CCVR(HeadFromStatistics):
    """CCVR (Luo et al., 2021): retrain the head on equally many virtual features of each class."""

    name = "ccvr"
    declares = Declaration(
        why_not_private="it sends statistics of each class without noise; 'lda' has a private form",
        sends_by_class=True,
        fits_head=True,
        balances=True,
        finish_only=True,
    )
    unseen = "they keep their trained weights, uncalibrated"

    class Options(StatisticsOptions):
        covariance: Literal["full", "diagonal"] = "full"
        """Whether each class has a full covariance matrix, or only its diagonal."""
        samples: int = Field(0, ge=0, le=100_000)
        """Virtual features a class. 0: 100,000 over the number of classes, kept within 100 to
        10,000."""
        epochs: int = Field(10, ge=1)
        """The epochs of retraining, at momentum 0.9 and weight decay 1e-5."""
        batch_size: int = Field(64, ge=1)
        """The virtual features in one step."""
        lr: float = Field(0.003, gt=0)
        """The learning rate of retraining."""

    options: Options

    @property
    def moments(self) -> Moments:
        return self.options.covariance

    def fit(self, pooled: Pooled, head: Arrays) -> Arrays:
        options = self.options
        present = pooled.present
        settings = Train(
            epochs=options.epochs,
            batch_size=options.batch_size,
            lr=options.lr,
            momentum=0.9,
            weight_decay=1e-5,
            precision="fp32",
        )
        rows = head_for({name: array[present] for name, array in head.items()})
        count = options.samples or max(VIRTUAL_FEATURES // max(len(present), 10), 100)
        virtual = virtual_features(pooled, count, self.seed)
        trained = train(Classifier.on_features(rows), virtual, Plan(settings, self.seed))
        if not trained.loss.isfinite():
            raise FloatingPointError("retraining the head diverged; lower ccvr.lr")
        calibrated = {name: array.copy() for name, array in head.items()}
        for name, array in to_arrays(rows.state_dict()).items():
            calibrated[name][present] = array
        return nest(HEAD, calibrated)
