"""What the sites are asked for a description, in this order. Every answer adds up."""

import numpy as np
from pydantic import BaseModel

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.protocol.messages import QueryRequest

NAME_LENGTHS = "the lengths of the columns' names"
NAMES = "the names of the columns and their common values"
FIGURES = "the rounded figures of the columns"
DIFFERENCES = "the columns that differ from the other sites'"

_GIVEN = "given"


def request_for(question: str, given: BaseModel | None = None) -> QueryRequest:
    """Return the request that asks a question, with what the sites need to answer it."""
    payloads: Arrays = {}
    if given is not None:
        payloads[_GIVEN] = np.frombuffer(given.model_dump_json().encode(), np.uint8)
    return QueryRequest(model={}, question=question, payloads=payloads)


def given_in(request: QueryRequest) -> bytes:
    """Return the JSON that came with a question."""
    return request.payloads[_GIVEN].tobytes()
