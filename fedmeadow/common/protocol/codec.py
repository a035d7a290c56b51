"""The one translation between our requests and replies and Flower's records.

Training and evaluation use the record names of Flower's own strategies, so either side can be
someone else's. A reply is read lazily and without copies; it raises one of `MALFORMED` or KeyError.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from tokenize import TokenError
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedmeadow.common.arrays import Arrays, Layout
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.contribution import Contribution, Delta
from fedmeadow.common.protocol.frozen import FrozenArrays, model_and_payloads
from fedmeadow.common.protocol.messages import (
    EvaluateReply,
    EvaluateRequest,
    PartialSum,
    QueryReply,
    QueryRequest,
    ReleaseReply,
    ReleaseRequest,
    Reply,
    Request,
    TrainReply,
    TrainRequest,
)

# NumPy parses an array's header as Python, hence the last three.
MALFORMED = (
    *(ArithmeticError, EOFError, IndexError, MemoryError, TypeError, ValueError),
    *(RecursionError, SyntaxError, TokenError),
)

_Records = dict[str, ArrayRecord | ConfigRecord]
_REQUESTS = {cls.kind: cls for cls in (TrainRequest, EvaluateRequest, QueryRequest, ReleaseRequest)}
# A field's key is its name with dashes, unless Flower has a name for it.
_KEYS = {f.name: f.name.replace("_", "-") for cls in _REQUESTS.values() for f in fields(cls)}
_KEYS |= {"model": wire.ARRAYS, "round": wire.ROUND}
_BESIDE_THE_MODEL = (wire.STATISTICS, wire.SCORES, wire.PARTIAL_SUM, wire.ENCODED)


@dataclass(frozen=True)
class RecordKeys:
    """What training and evaluation call the model, the config, and a reply's weight."""

    arrays: str = wire.ARRAYS
    config: str = wire.CONFIG
    weight: str = wire.EXAMPLES


USUAL_KEYS = RecordKeys()


def request_keys(kind: str) -> set[str]:
    """Return the names of the records and config keys that a request of this kind is read from."""
    return {_KEYS[field.name] for field in fields(_REQUESTS[kind])}


class RequestEncoder:
    """The encoder of one exchange. Arrays that several requests share become one record.

    `configs` holds, by message type, what a user's ServerApp adds to a request's config. The
    messages of those types have the `keys` of the user's ClientApp.
    """

    def __init__(
        self,
        frozen: FrozenArrays,
        configs: Mapping[str, Mapping[str, Any]] | None = None,
        keys: RecordKeys = USUAL_KEYS,
    ) -> None:
        self._frozen = frozen
        self._configs = configs or {}
        self._keys = keys
        self._encoded: dict[tuple[str, int], tuple[Arrays, _Records]] = {}

    def encode(self, request: Request) -> RecordDict:
        """Return a request's arrays as records, and its other fields as one config."""
        records: _Records = {}
        config = dict(self._configs.get(request.kind, {}))
        for name, value in vars(request).items():
            if value in ("", []):
                continue  # these are the defaults, and Flower cannot count their bytes
            if not isinstance(value, dict):
                config[_KEYS[name]] = value
            elif value or name == "model":
                records |= self._records(name, value)
        keys = self._keys if request.kind in self._configs else USUAL_KEYS
        model = records.pop(wire.ARRAYS)
        return RecordDict({keys.arrays: model, **records, keys.config: ConfigRecord(config)})

    def _records(self, name: str, arrays: Arrays) -> _Records:
        key = (name, id(arrays))
        if key not in self._encoded:
            rest, frozen = self._frozen.split(arrays) if name == "model" else (arrays, {})
            # The arrays are kept too, or others could take their id.
            self._encoded[key] = arrays, {_KEYS[name]: wire.to_record(rest), **frozen}
        return self._encoded[key][1]


class RequestDecoder:
    """The decoder of one pack. A model that its clients share is read only once."""

    def __init__(self) -> None:
        self._last: tuple[ArrayRecord | None, Arrays] = None, {}

    def decode(self, kind: str, content: RecordDict, frozen: Arrays) -> Request:
        """Return the request of a message type, completed by the `frozen` arrays."""
        if kind not in _REQUESTS:
            raise ValueError(f"unknown message type '{kind}'")
        records = wire.records_of(content, ArrayRecord)
        record = records.get(wire.ARRAYS)
        frozen_model, frozen_payloads = model_and_payloads(frozen)
        if record is not self._last[0]:
            self._last = record, frozen_model | wire.from_record(record)
        config = dict(content[wire.CONFIG].items()) if wire.CONFIG in content else {}
        values: dict[str, Any] = {"model": self._last[1]}
        for name in _REQUESTS[kind].__dataclass_fields__.keys() - {"kind", "model"}:
            key = _KEYS[name]
            if key in config:
                values[name] = config[key]
            elif key in records:
                values[name] = wire.from_record(records[key])
        values["payloads"] = frozen_payloads | values.get("payloads", {})
        return _REQUESTS[kind](**values)


def encode_reply(reply: Reply) -> RecordDict:
    """Return the records of any reply."""
    arrays: dict[str, Arrays] = {}
    match reply:
        case TrainReply(contribution, scores):
            metrics = contribution.metrics | {wire.EXAMPLES: contribution.samples}
            arrays = {wire.STATISTICS: contribution.statistics, wire.SCORES: scores}
            arrays[wire.ENCODED] = reply.encoded
            # Flower's own strategies allow one ArrayRecord only, and need that one.
            content = RecordDict({wire.ARRAYS: wire.to_record(contribution.delta.trained)})
        case EvaluateReply(samples, metrics, scores):
            metrics = metrics | {wire.EXAMPLES: samples}
            arrays = {wire.SCORES: scores}
            content = RecordDict()
        case QueryReply(answer):
            metrics = {}
            content = RecordDict({wire.STATISTICS: wire.to_record(answer)})
        case ReleaseReply(metrics, scores):
            arrays = {wire.SCORES: scores}
            content = RecordDict()
    content.update({key: wire.to_record(named) for key, named in arrays.items() if named})
    content[wire.METRICS] = MetricRecord({**metrics})
    return content


def encode_partial_sum(clients: list[str], words: Arrays, size: int) -> RecordDict:
    """Return the records that each of these clients' replies holds in place of its model.

    `size` is the bytes of the model that one of them would have held. The `words` are not copied,
    so they must not be changed afterwards.
    """
    summed = ConfigRecord({"clients": clients, "bytes": size})
    return RecordDict({wire.SUMMED: summed, wire.PARTIAL_SUM: wire.lend_record(words)})


def decode_train_reply(
    client: str, content: RecordDict, origin: Arrays, layout: Layout, keys: RecordKeys = USUAL_KEYS
) -> TrainReply:
    """Read a client's reply to training.

    `origin` is the model that the client was sent. Frozen arrays in the reply are ignored.
    """
    records = wire.records_of(content, ArrayRecord)
    metrics = _metrics(content)
    statistics, scores, words, encoded = (records.pop(key, None) for key in _BESIDE_THE_MODEL)
    trained = layout.unfrozen(wire.view_record(next(iter(records.values()), None)))
    samples = _samples(metrics, keys.weight)
    summed = None
    if words is not None:
        clients = cast(list[str], content[wire.SUMMED]["clients"])
        summed = PartialSum(clients, partial(wire.view_record, words))
    delta = Delta(trained, origin, layout)
    contribution = Contribution(
        client, delta, samples, samples, wire.from_record(statistics), metrics
    )
    return TrainReply(contribution, wire.view_record(scores), summed, wire.from_record(encoded))


def decode_evaluate_reply(content: RecordDict, keys: RecordKeys = USUAL_KEYS) -> EvaluateReply:
    """Read a client's reply to an evaluation."""
    metrics = _metrics(content)
    scores = wire.records_of(content, ArrayRecord).get(wire.SCORES)
    return EvaluateReply(_samples(metrics, keys.weight), metrics, wire.view_record(scores))


def decode_query_reply(content: RecordDict) -> QueryReply:
    """Read a client's answer to a query."""
    return QueryReply(wire.from_record(content.array_records[wire.STATISTICS]))


def decode_release_reply(content: RecordDict) -> ReleaseReply:
    """Read a client's reply to the release."""
    scores = wire.records_of(content, ArrayRecord).get(wire.SCORES)
    return ReleaseReply(_metrics(content), wire.view_record(scores))


def _metrics(content: RecordDict) -> dict[str, float]:
    """Return the single numbers of a reply, whatever its records are called."""
    records = wire.records_of(content, MetricRecord).values()
    return {k: v for record in records for k, v in record.items() if not isinstance(v, list)}


def _samples(metrics: Mapping[str, float], key: str) -> float:
    """Return a reply's whole number of examples, or any weight that stands in for it."""
    count = metrics[key]
    if key != wire.EXAMPLES:
        if not 0 <= count < 2**40:
            raise ValueError(f"it reports {key} = {count}")
        return count
    if not 0 <= count < 2**40 or count != int(count):
        raise ValueError(f"it reports {count} examples")
    return int(count)
