"""Lets a ClientApp that was built from `client_fn` serve Strategies of Flower's Message API."""

from flwr.app import Context, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.compat.common import recorddict_compat as compat

from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.protocol import wire

_ITS_OWN_RECORDS = ("fitins.parameters", "evaluateins.parameters")


def as_fit_or_evaluate(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Turn a message with a model and a config into a call of `fit` or `evaluate`, and back."""
    kind = message.metadata.message_type
    records = message.content.array_records
    is_call = kind in (MessageType.TRAIN, MessageType.EVALUATE) and len(records) == 1
    if not is_call or records.keys() & _ITS_OWN_RECORDS:
        return call_next(message, context)
    [(key, record)] = records.items()
    parameters = ndarrays_to_parameters(record.to_numpy_ndarrays())
    config = {
        name: value
        for settings in message.content.config_records.values()
        for name, value in settings.items()
        if not isinstance(value, list)
    }
    if kind == MessageType.TRAIN:
        message.content = compat.fitins_to_recorddict(FitIns(parameters, config), keep_input=False)
    else:
        asked = EvaluateIns(parameters, config)
        message.content = compat.evaluateins_to_recorddict(asked, keep_input=False)
    reply = call_next(message, context)
    if reply.has_error():
        return reply
    if kind == MessageType.EVALUATE:
        scored = compat.recorddict_to_evaluateres(reply.content)
        metrics = MetricRecord({"loss": scored.loss, **_numbers(scored)})
        return Message(RecordDict({wire.METRICS: metrics}), reply_to=message)
    fitted = compat.recorddict_to_fitres(reply.content, keep_input=False)
    metrics = MetricRecord({**_numbers(fitted)})
    arrays = parameters_to_ndarrays(fitted.parameters)
    if len(arrays) != len(record):
        raise InputError(f"`fit` got {len(record)} arrays, and returned {len(arrays)}.")
    trained = wire.to_record(dict(zip(record, arrays, strict=True)))
    return Message(RecordDict({key: trained, wire.METRICS: metrics}), reply_to=message)


def _numbers(result: FitRes | EvaluateRes) -> dict[str, float]:
    """Return the metrics that a MetricRecord can hold, or raise RunError if the call failed."""
    if result.status.code != Code.OK:
        raise RunError(result.status.message)
    numbers = {k: float(v) for k, v in result.metrics.items() if isinstance(v, int | float)}
    return numbers | {wire.EXAMPLES: result.num_examples}
