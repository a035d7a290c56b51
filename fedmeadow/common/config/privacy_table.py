"""What the server may learn of a client."""

from typing import Literal

from pydantic import Field

from fedmeadow.common.config.table import Table

# The fewest groups, such as patients, whose features may stand behind a class's statistics.
FLOOR = 5
# Whether class statistics travel as a secure sum. With "auto" they do wherever real sites can.
Secure = bool | Literal["auto"]


class Privacy(Table):
    """The table `[privacy]`: secure sums and differential privacy."""

    secure: bool = False
    """The server gets only sums over the clients."""
    threshold: int = Field(0, ge=0)
    """The fewest clients of a secure sum. 0 is the least that is safe."""
    epsilon: float = Field(0.0, ge=0)
    """The budget of differential privacy, or 0 for none. It needs the extra `privacy`."""
    delta: float = Field(1e-5, ge=1e-12, lt=1)
    """The δ of that budget."""
    unit: Literal["example", "client"] = "example"
    """What the budget protects: an example, or its group where the data has groups; or a whole
    `"client"`."""
    clip: float = Field(1.0, gt=0)
    """The longest gradient of one example, or the longest update of one client."""
    head_share: float = Field(0.5, gt=0, lt=1)
    """The share of the budget for closed-form heads, in a run that also has rounds."""

    @property
    def hides_clients(self) -> bool:
        """Whether a client keeps its own counts and scores to itself."""
        return self.secure or bool(self.epsilon)

    @property
    def pools_counts(self) -> bool:
        """Whether their exact totals may still reach the server, through secure sums."""
        return self.secure and not self.epsilon

    @property
    def server_adds_noise(self) -> bool:
        """Whether the server is trusted with the updates. Otherwise the clients add the noise."""
        return bool(self.epsilon) and self.unit == "client" and not self.secure
