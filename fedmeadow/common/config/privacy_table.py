"""The table `[privacy]`: what the server may learn of a client."""

from typing import Literal

from pydantic import Field

from fedmeadow.common.config.table import Table


class Privacy(Table):
    secure: bool = False
    threshold: int = Field(0, ge=0)  # the fewest clients of a secure sum; 0: the least that is safe
    epsilon: float = Field(0.0, ge=0)  # 0: no differential privacy
    delta: float = Field(1e-5, ge=1e-12, lt=1)
    unit: Literal["example", "client"] = "example"
    clip: float = Field(1.0, gt=0)  # the norm of an example's gradient, or of a client's update
    head_share: float = Field(0.5, gt=0, lt=1)  # of the budget, in a run that also has rounds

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
        """Only where it is trusted with the clients' updates. Otherwise they add it themselves."""
        return bool(self.epsilon) and self.unit == "client" and not self.secure
