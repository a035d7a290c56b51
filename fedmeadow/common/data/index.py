"""A source's examples as one table, which is all that is known of them without their inputs."""

import base64
import zlib
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, PlainSerializer, PlainValidator

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notice, Notices, Severity
from fedmeadow.common.tasks.registry import targets_type
from fedmeadow.common.tasks.targets import Targets


def _as_json(targets: Targets) -> dict[str, Any]:
    """A thousand findings an example would be too long as a list of numbers."""
    values = targets.values
    return {
        "task": targets.task,
        "names": targets.names,
        "doubt": targets.doubt,
        "array": [values.dtype.str, values.shape],
        "values": base64.b64encode(zlib.compress(values.tobytes(), 1)).decode(),
    }


def _from_json(stored: Any) -> Targets:
    if isinstance(stored, Targets):
        return stored
    dtype, shape = stored["array"]
    values = np.frombuffer(zlib.decompress(base64.b64decode(stored["values"])), dtype)
    return targets_type(stored["task"])(stored["names"], values.reshape(shape), stored["doubt"])


class Index(BaseModel, frozen=True):
    """A row for each example that is used: those for training, then test, then validation.

    Attributes:
        name: The source, for messages.
        inputs: Each example's row in the source's listing, which has its input and its origin.
        targets: What a model is to answer for each.
        sites: Each example's site, or nothing if the source names none.
        groups: A number for each example's group. One without a group is its own.
        train_count: The number of training examples.
        test_count: The number of test examples.
        has_test: Whether the source has a test split, even an empty one.
        has_groups: Whether the source names the groups of its training and test examples.
        group_keys: A hash of each example's group's name, or 0; or nothing without groups.
        counts_groups: Whether those names are consecutive numbers, which sites may each use.
        found_column: A column that no key names, and that seems to hold the groups.
        basis: Where the labels came from, if there was a choice.
        inner_names: Those of folders that recur inside the class folders.
        notices: Notes on the reading, and doubts until it is `settled`.
    """

    name: str
    inputs: list[int]
    targets: Annotated[Targets, PlainValidator(_from_json), PlainSerializer(_as_json)]
    sites: list[str]
    groups: list[int]
    train_count: int
    test_count: int
    has_test: bool
    has_groups: bool
    group_keys: list[int]
    counts_groups: bool
    found_column: str
    basis: str
    inner_names: list[str]
    notices: list[Notice]

    def part(self, validation: bool = False) -> slice:
        """Return the training and test rows, or the validation rows, which are stored apart."""
        end = self.train_count + self.test_count
        return slice(end, None) if validation else slice(end)

    def rows(self, validation: bool = False) -> list[int]:
        """Return the rows that such a `part` has in the source's listing."""
        return self.inputs[self.part(validation)]

    def settled(self, reading: Reading) -> Self:
        """Return the index under the keys that no cache depends on.

        Its classes are renamed. A doubt refuses a strict reading, and is a note otherwise.
        """
        data = reading.data
        found = Notices(self.notices)
        _refuse_doubts(found, data)
        if self.targets.doubt and reading.leaves_task_open:
            raise InputError(self.targets.doubt)
        targets = self.targets.settled(self.name, data, found)
        if not data.as_0_3:
            tested = targets[self.train_count : self.part().stop]
            targets[: self.train_count].check_split(self.name, tested, found)
        notices = [Notice(doubt) for doubt in _refuse_doubts(found, data)]
        notices += [notice for notice in found if notice.severity is not Severity.DOUBT]
        return self.model_copy(update={"targets": targets, "notices": notices})


def _refuse_doubts(notices: Notices, data: Data) -> list[str]:
    """Refuse a strict reading for the first doubt that no key has settled, or return them all."""
    doubts = [notice for notice in notices if notice.severity is Severity.DOUBT]
    doubts.sort(key=lambda doubt: not doubt.settled_by)  # those about the classes come first
    if data.classes:
        doubts = [doubt for doubt in doubts if doubt.settled_by != "data.classes"]
    if doubts and data.strict:
        raise InputError(doubts[0].text)
    return [doubt.text for doubt in doubts]
