"""The table `[privacy]`: what the server may learn of a client."""

from typing import Literal

from pydantic import Field

from fedmeadow.common.config.table import Table


class Privacy(Table):
    secure: bool = False
    epsilon: float = Field(0.0, ge=0)  # 0: no differential privacy
    delta: float = Field(1e-5, gt=0, lt=1)
    unit: Literal["example", "client"] = "example"
