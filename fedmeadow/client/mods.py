"""Flower's mods around our client.

A message to a node is a pack of requests. A mod is called for each client in it, and so sees what
it would in any other app: one request, and one client's reply.
"""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import partial

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod
from flwr.clientapp.typing import ClientAppCallable, Mod

from fedmeadow.common.config.privacy_table import Privacy
from fedmeadow.common.errors import ExperimentError, InputError
from fedmeadow.common.protocol import wire
from fedmeadow.strategies.registry import parts_from_json

Respond = Callable[[RecordDict], RecordDict]  # from one client's request to its reply

_CLIPPING_MODS = (fixedclipping_mod, adaptiveclipping_mod)


class ModRefusalError(ExperimentError):
    """The node's mods do not go with the run, so every client's request would fail alike."""


class Mods:
    """A ClientApp's mods, the outermost first.

    Raises:
        InputError: One of them can never work with our client.
    """

    def __init__(self, mods: Sequence[Mod] = ()) -> None:
        for mod in mods:
            _check_is_usable(mod)
        self._mods = [_UpdateMod(mod) if _changes_updates(mod) else mod for mod in mods]

    def __len__(self) -> int:
        return len(self._mods)

    def check(self, privacy: Privacy) -> None:
        """Raise ModRefusalError if a mod would change updates that `[privacy]` protects."""
        names = [_name(mod.stock) for mod in self._mods if isinstance(mod, _UpdateMod)]
        if names and privacy.hides_clients:
            raise ModRefusalError(
                f"{names[0]} cannot change an update that privacy.secure has masked or "
                "privacy.epsilon has accounted for. Leave out the mod, or [privacy]."
            )

    def respond(
        self, pack: Message, context: Context, request: RecordDict, respond: Respond
    ) -> RecordDict:
        """Return one client's reply to its `request` from the `pack`, by way of all mods."""
        if not self._mods:
            return _unless_unclipped(respond, request)

        def innermost(message: Message, _context: Context) -> Message:
            return Message(_unless_unclipped(respond, message.content), reply_to=message)

        call: ClientAppCallable = innermost
        for mod in reversed(self._mods):
            call = partial(_call, mod, call)
        # The clients of a pack share their records, and a mod may edit them.
        return call(_with_content(pack, deepcopy(request)), context).content


def _call(mod: Mod, call_next: ClientAppCallable, message: Message, context: Context) -> Message:
    """Raise an error that a mod returns, as Flower's mods cannot all read one from the next."""
    reply = mod(message, context, call_next)
    if not isinstance(reply, Message):
        raise ExperimentError(f"The mod {_name(mod)} must return a Message.")
    if reply.has_error():
        raise ExperimentError(reply.error.reason or f"{_name(mod)} gave error {reply.error.code}.")
    return reply


def _unless_unclipped(respond: Respond, request: RecordDict) -> RecordDict:
    """The server's noise would protect nobody if a client passed over the norm that it is sent."""
    if wire.CLIPPING_NORM in request.get(wire.CONFIG, {}):
        raise ModRefusalError(
            f"The Strategy sends '{wire.CLIPPING_NORM}', which no mod applies. Give "
            "fixedclipping_mod or adaptiveclipping_mod to make_client_app(mods=[...])."
        )
    return respond(request)


@dataclass(frozen=True)
class _UpdateMod:
    """One of Flower's mods that clip or blur an update. It is shown training alone.

    Those want the same arrays in the request and in the reply, and no other record of arrays. Our
    replies may lack frozen arrays, and hold scores.
    """

    stock: Mod

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        kind = message.metadata.message_type
        request = message.content
        norm = self._take_norm(request) if kind == MessageType.TRAIN else ConfigRecord()
        reply = call_next(message, context)
        if isinstance(self.stock, LocalDpMod) and kind in (MessageType.TRAIN, wire.ASK):
            _check_sends_only_updates(request, reply.content)
        if kind != MessageType.TRAIN:
            return reply
        if wire.ENCODED in reply.content:
            raise ModRefusalError(
                f"{_name(self.stock)} cannot change an update that a method has encoded. Leave "
                "out the mod, or that method."
            )
        sent = request.array_records[wire.ARRAYS]
        trained = reply.content.array_records[wire.ARRAYS]
        # BatchNorm's count of batches would use up the norm, and frozen arrays have not moved.
        names = [name for name, a in trained.items() if name in sent and "float" in a.dtype]
        asked = RecordDict({wire.ARRAYS: _only(names, sent), wire.CONFIG: norm})
        update = RecordDict({wire.ARRAYS: _only(names, trained), **reply.content.metric_records})
        shown = _with_content(reply, update)
        changed = _call(self.stock, lambda *_: shown, _with_content(message, asked), context)
        for name, array in changed.content.array_records[wire.ARRAYS].items():
            # Noise can take a variance below zero, and raising it again reveals nothing.
            is_variance = name.endswith("running_var")
            trained[name] = Array(array.numpy().clip(min=0)) if is_variance else array
        return reply

    def _take_norm(self, request: RecordDict) -> ConfigRecord:
        """Return what a clipping mod needs of the config, and take that out of the request."""
        if self.stock not in _CLIPPING_MODS:
            return ConfigRecord()
        config = request.config_records.get(wire.CONFIG, ConfigRecord())
        if wire.CLIPPING_NORM not in config:
            raise ModRefusalError(
                f"{_name(self.stock)} needs '{wire.CLIPPING_NORM}' from the server. Wrap the "
                "Strategy in Flower's DifferentialPrivacyClientSideFixedClipping or "
                "DifferentialPrivacyClientSideAdaptiveClipping."
            )
        return ConfigRecord({wire.CLIPPING_NORM: config.pop(wire.CLIPPING_NORM)})


def _check_sends_only_updates(request: RecordDict, reply: RecordDict) -> None:
    """A method that will ask its questions after the last round is refused in the first."""
    from fedmeadow.strategies.contract.part import overrides  # loads PyTorch

    senders = {name.partition("/")[0] for name in reply.get(wire.STATISTICS, {})}
    config = request.config_records.get(wire.CONFIG, ConfigRecord())
    for part in parts_from_json(str(config.get("parts", "{}"))):
        if part.name in senders or overrides(part, "answer"):
            raise ModRefusalError(
                f"LocalDpMod blurs only the model, and '{part.name}' also sends statistics of the "
                'data, which would leave without noise. Use a method such as "fedavg", or '
                "privacy.epsilon in place of the mod."
            )


def _check_is_usable(mod: Mod) -> None:
    if not callable(mod) or isinstance(mod, type):
        raise InputError(f"A mod is a function or an object that can be called, and not {mod!r}.")
    module = getattr(mod, "__module__", "")
    if module.startswith("flwr.client.mod.secure_aggregation"):
        raise InputError(
            f"{_name(mod)} answers only Flower's SecAgg workflows, which cannot drive FedMeadow's "
            "client. Set privacy.secure = true, which needs no mod."
        )
    if module.startswith("flwr.client.mod."):
        raise InputError(
            f"{_name(mod)} from flwr.client.mod reads only the messages of Flower's legacy "
            "strategies. Import it from flwr.clientapp.mod."
        )


def _changes_updates(mod: Mod) -> bool:
    return isinstance(mod, LocalDpMod) or mod in _CLIPPING_MODS


def _name(mod: Mod) -> str:
    return getattr(mod, "__name__", type(mod).__name__)


def _only(names: list[str], record: ArrayRecord) -> ArrayRecord:
    return ArrayRecord({name: record[name] for name in names})


def _with_content(message: Message, content: RecordDict) -> Message:
    twin = copy(message)
    twin.content = content
    return twin
