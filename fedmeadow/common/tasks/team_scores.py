"""What some clients report of one split, counted together and held in a few arrays."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.tasks.base import Task
from fedmeadow.common.tasks.scoring import BY_DOMAIN, Outcomes, SplitScores

_LENGTHS = "lengths"


@dataclass(frozen=True)
class TeamScores:
    """Each client's part has the bits that it would have if the client had counted alone.

    Attributes:
        task: The model's.
        statistics: The clients' compact statistics, one after the other.
        lengths: The length of each client's.
        by_domain: For each client, a row a domain, as `Outcomes.sums_by` gives them.
    """

    task: Task
    statistics: Array
    lengths: Array
    by_domain: Array

    @classmethod
    def count(
        cls, task: Task, outcomes: Outcomes, sizes: Sequence[int], domain_of: Array, domains: int
    ) -> Self:
        """Count the outcomes of consecutive clients, which have `sizes` examples.

        `domain_of` holds the number of each example's domain, of which there are `domains`.
        """
        owners = np.repeat(np.arange(len(sizes)), sizes)
        sums = outcomes.sums_by(owners * domains + domain_of, len(sizes) * domains)
        by_domain = sums.reshape(len(sizes), domains, -1) * float(task.answers_each)
        return cls(task, *task.scoring.compact_each(outcomes, sizes), by_domain)

    @classmethod
    def from_arrays(cls, task: Task, arrays: Arrays) -> Self:
        """Read what `to_arrays` gave."""
        return cls(task, arrays[task.scoring.statistic_name], arrays[_LENGTHS], arrays[BY_DOMAIN])

    @property
    def data_bytes(self) -> int:
        """The size of the numbers that its clients would send if each were asked alone."""
        return self.statistics.nbytes + self.by_domain.nbytes

    def to_arrays(self) -> Arrays:
        """Return it as a team sends it."""
        statistics = {self.task.scoring.statistic_name: self.statistics}
        return statistics | {_LENGTHS: self.lengths, BY_DOMAIN: self.by_domain}

    def as_one_client(self) -> Arrays:
        """Return it as its only client sends it, for `SplitScores.read`."""
        [by_domain] = self.by_domain
        return {self.task.scoring.statistic_name: self.statistics, BY_DOMAIN: by_domain}

    def by_client(self) -> Iterator[SplitScores]:
        """Yield each client's scores."""
        scoring = self.task.scoring
        ends = pairwise([0, *self.lengths.cumsum().tolist()])
        for (start, stop), sums in zip(ends, self.by_domain, strict=True):
            yield SplitScores(scoring, scoring.from_compact(self.statistics[start:stop]), [sums])

    def means_of(self, client: SplitScores) -> tuple[int, dict[str, float]]:
        """Return the number of a client's examples, and its basic score and mean loss by key."""
        [sums] = client.domain_sums
        answers, *_, loss = map(math.fsum, sums.T.tolist())
        # Without examples these are undefined, and then they are weighted by none.
        means = {self.task.scores[0].key: client.basic or 0.0, "loss": loss / max(answers, 1)}
        return round(answers) // self.task.answers_each, means
