"""Joins the NumPyClient to Flower's Message API."""

from flwr.app import ConfigRecord, MessageType, MetricRecord, RecordDict

from fedmeadow.client.numpy_client import NAMES, Config, MeadowClient, list_arrays, name_arrays
from fedmeadow.common import wire


def respond(client: MeadowClient, kind: str, request: RecordDict) -> RecordDict:
    model, extras = (
        wire.from_record(request.array_records.get(key)) for key in (wire.ARRAYS, wire.EXTRAS)
    )
    parameters, config = list_arrays(model, extras)
    settings = request.config_records.get(wire.CONFIG, ConfigRecord())
    config |= {key: value for key, value in settings.items() if not isinstance(value, list)}

    match kind:
        case MessageType.TRAIN:
            scores = client.evaluate(parameters, config)[2] if config.get(wire.SCORE_FIRST) else {}
            arrays, examples, results = client.fit(parameters, config)
            results |= {key: text for key, text in scores.items() if isinstance(text, str)}
            model, extras = name_arrays(arrays, results)
            reply = _records(results | {wire.EXAMPLES: examples})
            reply[wire.ARRAYS] = wire.to_record(model)
            if extras:  # Flower's own strategies allow one ArrayRecord only
                reply[wire.EXTRAS] = wire.to_record(extras)
            return reply
        case MessageType.EVALUATE:
            loss, examples, results = client.evaluate(parameters, config)
            return _records(results | {"loss": loss, wire.EXAMPLES: examples})
        case wire.ASK:
            return RecordDict({wire.EXTRAS: wire.to_record(client.answer(parameters, config))})
        case wire.CENSUS:
            return RecordDict({wire.EXTRAS: wire.to_record(client.census())})
        case wire.RELEASE:
            return _records(client.release(parameters, config))
    raise ValueError(f"unknown message type '{kind}'")


def _records(results: Config) -> RecordDict:
    numbers = {key: value for key, value in results.items() if isinstance(value, int | float)}
    reply = RecordDict({wire.METRICS: MetricRecord({**numbers})})
    if text := {k: v for k, v in results.items() if k not in numbers and k != NAMES}:
        reply[wire.DETAILS] = ConfigRecord({**text})
    return reply
