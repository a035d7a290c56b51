"""How a method's question about each class is kept from showing a single patient."""

from dataclasses import dataclass

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.config.privacy_table import FLOOR, Secure

# The question that comes before the statistics. Its answer has `counts` and `groups` by class.
CLASS_SIZES = "class sizes"
# What the server adds to a question: two limits for each client, and the classes that it asks for.
MIN_COUNT = "min-count"
MIN_GROUPS = "min-groups"
CLASSES = "classes"


@dataclass(frozen=True)
class Floor:
    """What the experiment asks of the exchanges that sum features by class."""

    secure: Secure = "auto"
    min_count: int = 0  # of a class at each client; 0 if the experiment leaves it open
    of_sites: bool = False  # whether the clients are the data's own sites, real or simulated
    single_answers: bool = False  # whether the server must read what each client sends
    repeated: bool = False  # whether the run takes another total of the same features

    @property
    def least_at_each_client(self) -> int:
        """The smallest class in an answer that no sum hides. Dealt clients need no floor."""
        return self.min_count or (FLOOR if self.of_sites else 1)

    def at_each_client(self) -> Arrays:
        """Return the limit for such answers: in groups at a site, and otherwise in examples."""
        return {MIN_GROUPS if self.of_sites else MIN_COUNT: np.array(self.least_at_each_client)}

    def in_a_sum(self, classes: Array) -> Arrays:
        """Return the limits for answers that a secure sum hides. `classes` is a mask."""
        return {MIN_GROUPS: np.array(self.min_count), CLASSES: classes.astype(np.uint8)}
