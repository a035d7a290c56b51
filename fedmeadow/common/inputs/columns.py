"""How a table's columns become a model's inputs. The sites agree on it, and the spec stores it."""

from pydantic import BaseModel, Field

MOST_COLUMNS = 5_000
MOST_CATEGORIES = 1_000  # of one column
MOST_INPUTS = 10_000


class Column(BaseModel, frozen=True, allow_inf_nan=False):
    """A number becomes (x - mean) / scale, and a category a 1 in its own input.

    A missing number becomes the mean. A missing or unknown category sets no input.
    """

    name: str
    categories: tuple[str, ...] = ()  # none for a number
    shares: tuple[float, ...] = ()  # of the training rows, by category, if they are known
    mean: float = 0.0
    scale: float = Field(1.0, gt=0)
    flagged: bool = False  # whether one more input says that the value is missing
    yes_no: bool = False  # whether a number is only ever 1 or 0

    @property
    def inputs(self) -> int:
        return (len(self.categories) or 1) + self.flagged
