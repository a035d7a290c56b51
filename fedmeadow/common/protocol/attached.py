"""What a Strategy and a node with `attach` say to each other, beside the user's own messages."""

from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel

from fedmeadow.common.protocol import wire

MEET = "query.meet"
COUNTS = "class counts"  # the one question that no method asks
NO_FEATURES = 0  # as `Meeting.summed`: no method will ask for any
_RECORD = "fedmeadow"
# On the wire our message types have a prefix, since the user's app may have a "query.ask" too.
ON_THE_WIRE = {
    kind: kind.replace(".", ".fedmeadow_") for kind in (MEET, wire.ASK, wire.KEYS, wire.RELEASE)
}


class Meeting(BaseModel):
    """What the server plans, so that a node can refuse it before any training.

    Attributes:
        shapes: Those of the model's arrays, by the names of its `state_dict`. With None, each node
            may have another model.
        parts: The methods and their options, as a request has them.
        summed: The fewest nodes that a secure sum of features will have, or 1 if there is none.
    """

    shapes: dict[str, tuple[int, ...]] | None
    parts: str
    summed: int

    def to_content(self) -> RecordDict:
        """Return it as a message's records."""
        return RecordDict({_RECORD: ConfigRecord({"meeting": self.model_dump_json()})})

    @classmethod
    def of(cls, content: RecordDict) -> "Meeting":
        """Return what `to_content` put into these records."""
        return cls.model_validate_json(str(content[_RECORD]["meeting"]))


class NodeModel(BaseModel):
    """A node's reply to a meeting: the name of its model's head, and the shapes of its arrays."""

    head: str
    shapes: dict[str, tuple[int, ...]]

    def to_content(self) -> RecordDict:
        """Return it as a message's records."""
        return RecordDict({_RECORD: ConfigRecord({"model": self.model_dump_json()})})

    @classmethod
    def of(cls, content: RecordDict) -> "NodeModel":
        """Return what `to_content` put into these records."""
        return cls.model_validate_json(str(content[_RECORD]["model"]))
