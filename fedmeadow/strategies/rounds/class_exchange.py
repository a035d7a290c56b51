"""The one exchange of features by class. It opens no total behind which few patients stand."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import RunError
from fedmeadow.common.privacy.secure_terms import FEWEST, site_threshold
from fedmeadow.common.text import list_failures, some
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.floor import CLASS_SIZES, Floor
from fedmeadow.strategies.contract.views import Combine
from fedmeadow.strategies.rounds.coverage import GO_ON, Coverage, require_classes
from fedmeadow.strategies.rounds.exchange import Attendance, MissingAnswersError, TooFewRepliesError
from fedmeadow.strategies.rounds.question import Asker, Question
from fedmeadow.strategies.rounds.secure_sum import impossible

_BIASING_SHARE = 0.1  # of a class's examples; leaving out fewer is only a note


@dataclass(frozen=True)
class ClassExchange:
    """Where a secure sum hides each site, the floor is on a class's groups at all sites together.

    Elsewhere it is on those at each site. A simulation of sites leaves out the same classes as the
    real ones would, and skips only the masks.
    """

    question: Question
    floor: Floor
    federation: FederationInfo
    clients: Mapping[int, str]  # by node id
    asker: Asker
    coverage: Coverage
    note: Callable[[str], None]

    def total(self, combine: Combine | None) -> Arrays:
        """Return the total, or what `combine` makes of the single answers."""
        lost: dict[str, str] = {}
        while self._can_pool(len(self.clients) - len(lost)):
            try:
                return self._pooled(lost)
            except MissingAnswersError as error:
                # Nothing was opened. Without this site, another class may be under the floor.
                lost |= error.failures
            self._check_may_go_on(lost)
        return self._at_each_client(lost, combine)

    @property
    def _must_mask(self) -> bool:
        return self.floor.secure is True or self.federation.experiment.privacy.secure

    @property
    def _fewest_sites(self) -> int:
        experiment = self.federation.experiment
        fewest = max(FEWEST, experiment.privacy.threshold)
        if not self.federation.real:
            return fewest
        return max(fewest, site_threshold(experiment, experiment.partition.clients, training=False))

    def _can_pool(self, sites: int) -> bool:
        if self.floor.single_answers or not self.floor.of_sites:
            return False
        if self._must_mask:
            return True
        enough = sites >= self._fewest_sites
        return self.floor.secure == "auto" and enough and self.federation.can_mask

    def _pooled(self, lost: Mapping[str, str]) -> Arrays:
        """Count each class's groups, and then ask the very same sites for the large enough ones."""
        asker = self.asker.without(lost)
        masked = self._must_mask or self.federation.real
        classes = self.question.expected["counts"]
        counting = replace(
            self.question,
            name=CLASS_SIZES,
            given=self.floor.in_a_sum(np.ones(classes)),
            expected={"counts": classes, "groups": classes},
        )
        sizes, counted = asker.add_up(counting, masked, of_all=True)
        large = sizes["groups"] >= FLOOR
        small = (sizes["groups"] > 0) & ~large
        attendance = self._with_lost(counted, lost)
        least = self.question.part.declares.least_reported
        # A run that must wait for a lost site stops now. Its next total will include that site.
        require_classes(self.federation, self.question.task, attendance, "train", least, small)

        given = self.question.given | self.floor.in_a_sum(large)
        total, _ = asker.add_up(replace(self.question, given=given), masked, of_all=True)
        if not np.array_equal(total["counts"], sizes["counts"] * large):
            cause = ValueError("its counts of classes are not those that the sites gave before")
            raise impossible(self.question.task, cause)
        self.coverage.require(self.question.task, attendance, least, small)
        self._disclose_small_classes(small)
        self._disclose_withheld(sizes["counts"], attendance)
        return total

    def _at_each_client(self, lost: Mapping[str, str], combine: Combine | None) -> Arrays:
        asker = self.asker.without(lost)
        question = replace(self.question, given=self.question.given | self.floor.at_each_client())
        least = self.floor.least_at_each_client
        if combine is None:
            total, answered = asker.add_up(question, self._must_mask)
            attendance = self._with_lost(answered, lost)
            self.coverage.require(question.task, attendance, least)
            self._disclose_withheld(total["counts"], attendance)
            return total
        with asker.spill(question) as (answers, answered):
            attendance = self._with_lost(answered, lost)
            self.coverage.require(question.task, attendance, least)
            self._disclose_withheld(np.sum(list(answers.deltas("counts")), axis=0), attendance)
            return combine(answers)

    def _with_lost(self, attendance: Attendance, lost: Mapping[str, str]) -> Attendance:
        return replace(
            attendance, asked=dict(self.clients), failures={**lost, **attendance.failures}
        )

    def _check_may_go_on(self, lost: dict[str, str]) -> None:
        task = self.question.task
        left = [name for name in self.clients.values() if name not in lost]
        Attendance(dict(self.clients), left, lost).require(task, self.coverage.quorum)
        if self._must_mask and len(left) < self._fewest_sites:
            raise TooFewRepliesError(
                f"Too few clients are left for the secure sum for {task}. {list_failures(lost)}."
            )
        if self.floor.repeated and not self.federation.experiment.faults.allow_missing:
            who = some(sorted(lost))
            raise RunError(
                f"This run sums the same features twice, so without {who} the difference of the "
                f"totals could show a single patient. {list_failures(lost)}. Bring {who} back and "
                f"resume the run. {GO_ON.format(who)}"
            )

    def _disclose_small_classes(self, small: Array) -> None:
        if not (self.question.part.declares.fits_head and small.any()):
            return
        names = some((self.federation.spec.classes[label] for label in np.flatnonzero(small)), 10)
        self.coverage.disclose(
            f"'{self.question.part.name}' got no statistics of {names}, so its head will miss "
            f"them. The sites together train on fewer than {FLOOR} groups, such as patients, of "
            "each, and a total of so few could show one of them."
        )

    def _disclose_withheld(self, reported: Array, attendance: Attendance) -> None:
        """A head that gets a class from some sites only may learn the sites' differences for it."""
        if not self.question.part.declares.fits_head:
            return
        held = self._held(attendance)
        shares = (held - reported) / np.maximum(held, 1)
        labels = [label for label in np.argsort(-shares, kind="stable") if shares[label] > 0]
        if not labels:
            return
        names = self.federation.spec.classes
        left_out = (f"{held[c] - reported[c]:.0f} of {held[c]:.0f} of {names[c]}" for c in labels)
        tell = self.coverage.disclose if shares.max() >= _BIASING_SHARE else self.note
        tell(
            f"'{self.question.part.name}' fitted its head without some training examples, so it "
            f"may serve their clients worse: {some(left_out, 10)}. {self._why_withheld()}"
        )

    def _why_withheld(self) -> str:
        least = self.floor.min_count
        if not self.floor.of_sites:
            return f"With this min-count, a client leaves out a class of under {least} examples."
        reasons = [
            f"A site leaves out a class of under {FLOOR} groups where no secure sum hides it"
        ]
        if least > 1:
            reasons.append(f"one under the experiment's min-count of {least}")
        if self.federation.real:
            reasons.append("one under its own --min-count")
        return f"{', and '.join(reasons)}."

    def _held(self, attendance: Attendance) -> Array:
        """Return the training examples of each class at the clients that answered."""
        if not self.federation.hidden:
            return self.federation.class_counts("train", attendance.used)
        if attendance.failures and attendance.held is not None:
            return attendance.held
        return self.federation.class_counts("train")
