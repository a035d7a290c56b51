"""Joins the NumPyClient to Flower's Message API."""

from flwr.app import ArrayRecord, ConfigRecord, MessageType, MetricRecord, RecordDict
from flwr.common import NDArrays

from fedmeadow.client.numpy_client import NAMES, Config, MeadowClient, list_arrays, name_arrays
from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import RunError
from fedmeadow.common.protocol import wire
from fedmeadow.strategies.aggregation.mean import MoveSum

_FEWEST_TO_FOLD = 3  # a sum is twice the size of a model


class Adapter:
    """For one pack: a model that its clients share is read once, and their moves may be added."""

    def __init__(self, clients: int) -> None:
        self._folds = clients >= _FEWEST_TO_FOLD
        self._read: tuple[ArrayRecord | None, Arrays] = None, {}
        self._moves: MoveSum | None = None
        self._carrier: RecordDict | None = None

    def respond(self, client: MeadowClient, kind: str, request: RecordDict) -> RecordDict:
        if (record := request.array_records.get(wire.ARRAYS)) is not self._read[0]:
            self._read = record, wire.from_record(record)
        extras = wire.from_record(request.array_records.get(wire.EXTRAS))
        parameters, config = list_arrays(self._read[1], extras)
        settings = request.config_records.get(wire.CONFIG, ConfigRecord())
        config |= {key: value for key, value in settings.items() if not isinstance(value, list)}

        match kind:
            case MessageType.TRAIN:
                return self._fit(client, parameters, config)
            case MessageType.EVALUATE:
                loss, examples, results = client.evaluate(parameters, config)
                return _records(results | {"loss": loss, wire.EXAMPLES: examples})
            case wire.ASK:
                return RecordDict({wire.EXTRAS: wire.to_record(client.answer(parameters, config))})
            case wire.RELEASE:
                return _records(client.release(parameters, config))
        raise ValueError(f"unknown message type '{kind}'")

    def close(self) -> None:
        """Put the sum on one of the replies that it covers."""
        if self._moves and self._carrier is not None:
            self._carrier[wire.PARTIAL_SUM] = wire.to_record(self._moves.export())

    def _fit(self, client: MeadowClient, parameters: NDArrays, config: Config) -> RecordDict:
        scores = client.evaluate(parameters, config)[2] if config.get(wire.SCORE_FIRST) else {}
        arrays, examples, results = client.fit(parameters, config)
        results |= {key: text for key, text in scores.items() if isinstance(text, str)}
        model, extras = name_arrays(arrays, results)
        reply = _records(results | {wire.EXAMPLES: examples})
        if self._folds and config.get(wire.FOLD) and examples and not extras:
            record, received = self._read
            self._moves = self._moves or MoveSum(received, ours=True)
            try:
                self._moves.check(model, examples)
            except ValueError as error:
                raise RunError(str(error)) from None  # in the words that the server would use
            self._moves.add(model, examples, examples)
            size = sum(len(array.data) for array in (record or {}).values())
            reply[wire.FOLDED], self._carrier = ConfigRecord({"bytes": size}), reply
            return reply
        reply[wire.ARRAYS] = wire.to_record(model)
        if extras:  # Flower's own strategies allow one ArrayRecord only
            reply[wire.EXTRAS] = wire.to_record(extras)
        return reply


def _records(results: Config) -> RecordDict:
    numbers = {key: value for key, value in results.items() if isinstance(value, int | float)}
    reply = RecordDict({wire.METRICS: MetricRecord({**numbers})})
    if text := {k: v for k, v in results.items() if k not in numbers and k != NAMES}:
        reply[wire.DETAILS] = ConfigRecord({**text})
    return reply
