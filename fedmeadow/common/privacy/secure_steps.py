"""What the server and a client say in each step of a secure sum.

The steps are those of Flower's SecAgg+ (Bonawitz et al., 2017; Bell et al., 2020), with the
signatures and the consistency check that the first paper adds against a server that lies.
"""

import json
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

VERSION = 3  # both sides must mask, sign and check alike
PublicKey = Annotated[bytes, Field(min_length=32, max_length=32)]


class Said(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    version: int = VERSION


class Setup(Said, frozen=True):
    step: Literal["setup"] = "setup"
    group: list[str]  # the clients among whom this one shares its secrets, itself too
    threshold: int  # the shares that give a secret back, and so the fewest clients in the sum
    clients: int = Field(ge=1, le=2**20)  # in the whole cohort


class Keys(Said, frozen=True):
    for_masks: PublicKey
    for_shares: PublicKey
    certificate: bytes = b""  # a site with credentials has these two
    signature: bytes = b""


class Share(Said, frozen=True):
    step: Literal["share"] = "share"
    keys: dict[str, Keys]


class ByPeer(Said, frozen=True):
    """Sealed shares, by whom they are for. In the last step open ones, by whose they are."""

    shares: dict[str, bytes]


class Mask(Said, frozen=True):
    """It comes with the request whose answer is to be masked."""

    step: Literal["mask"] = "mask"
    shares: dict[str, bytes]  # sealed, by sender


class Masked(Said, frozen=True):
    """It comes with the masked words."""

    shapes: bytes  # a digest of the names and shapes of the arrays in them
    signature: bytes = b""  # on what it was asked, and on the peers with which it has masks


class Confirm(Said, frozen=True):
    step: Literal["confirm"] = "confirm"
    summed: list[str]
    signatures: dict[str, bytes] = Field(default_factory=dict)  # that came with their answers


class Confirmed(Said, frozen=True):
    signature: bytes


class Unmask(Said, frozen=True):
    step: Literal["unmask"] = "unmask"
    summed: list[str]
    signatures: dict[str, bytes] = Field(default_factory=dict)


Step = Setup | Share | Mask | Confirm | Unmask
_STEPS: TypeAdapter[Step] = TypeAdapter(Annotated[Step, Field(discriminator="step")])
S = TypeVar("S", bound=Said)


def read_step(text: str) -> Step:
    return _read(_STEPS, text, "the server")


def read_reply(kind: type[S], text: str) -> S:
    return _read(TypeAdapter(kind), text, "it")


def _read(adapter: TypeAdapter[S], text: str, speaker: str) -> S:
    """Two versions would give a wrong sum, and no error."""
    said = json.loads(text)
    version = said.get("version") if isinstance(said, dict) else None
    if version != VERSION:
        raise ValueError(f"{speaker} runs version {version} of the secure sum, not {VERSION}")
    try:
        return adapter.validate_json(text)
    except ValidationError:
        raise ValueError(f"{speaker} sent a malformed step of the secure sum") from None
