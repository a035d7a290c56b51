"""A query's total through Flower's SecAgg+. Flower's legacy server API appears only here."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.common import FitIns, FitRes, Parameters, bytes_to_ndarray, parameters_to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.server import LegacyContext
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD
from flwr.server.workflow.constant import Key as WorkflowKey
from flwr.serverapp import Grid

from fedmeadow.common.arrays import Array
from fedmeadow.common.errors import RunError, explain
from fedmeadow.common.privacy import secure_encoding
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import MALFORMED
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.rounds.exchange import Attendance, exchange

_NEIGHBOURS, _THRESHOLD = 9, 0.6


def secure_sum(
    grid: Grid,
    names: Mapping[int, str],
    request: Callable[[str], RecordDict],
    size: int,
    timeout: float | None,
) -> tuple[Array, Attendance]:
    """The sum of the clients' digits, and who is in it."""
    secure_encoding.check_terms("A secure sum", len(names))
    relay, collector = _Relay(grid, names, request, size), _Collector(grid, names)
    state = RecordDict(
        {
            MAIN_CONFIGS_RECORD: ConfigRecord({WorkflowKey.CURRENT_ROUND: 1}),
            MAIN_PARAMS_RECORD: ArrayRecord(),
        }
    )
    # With these ranges, quantising a whole number only shifts it.
    workflow = SecAggPlusWorkflow(
        1.0 if len(names) <= _NEIGHBOURS else _NEIGHBOURS,
        _THRESHOLD,
        max_weight=1.0,
        clipping_range=float(secure_encoding.LARGEST_DIGIT),
        quantization_range=2 * secure_encoding.LARGEST_DIGIT,
        timeout=timeout,
    )
    try:
        workflow(cast(Grid, relay), LegacyContext(Context(1, 0, {}, state, {}), strategy=collector))
    except (KeyError, *MALFORMED) as error:
        raise RunError(f"The secure sum failed on a reply: {explain(error)}") from None
    if collector.total is None:
        raise RunError(f"Too few clients finished the secure sum. {list_failures(relay.failures)}.")
    left_out = {k: relay.failures.get(k, "no reply") for k in {*names.values()} - relay.summed}
    return collector.total, Attendance(dict(names), sorted(relay.summed), left_out)


class _Relay:
    """Tells each client its number, and adds the query to the step that needs its answer."""

    def __init__(
        self, grid: Grid, names: Mapping[int, str], request: Callable[[str], RecordDict], size: int
    ) -> None:
        self._grid, self._names, self._request, self._size = grid, names, request, size
        self.failures: dict[str, str] = {}
        self.summed: set[str] = set()

    def send_and_receive(self, messages: Iterable[Message], timeout: float | None) -> list[Message]:
        addressed, silent, collecting = [], set(), False
        for message in messages:
            node, step = message.metadata.dst_node_id, message.content[RECORD_KEY_CONFIGS]
            collecting = step[Key.STAGE] == Stage.COLLECT_MASKED_VECTORS
            content = self._request(self._names[node]) if collecting else RecordDict()
            content[RECORD_KEY_CONFIGS], content[wire.SECURE] = step, ConfigRecord({"node": node})
            addressed.append(Message(content, node, message.metadata.message_type))
            silent.add(self._names[node])
        usable = []
        for reply in exchange(self._grid, addressed, timeout):
            silent.discard(name := self._names[reply.metadata.src_node_id])
            if reply.has_error():
                self.failures[name] = str(reply.error.reason)
            elif collecting and not self._fits(reply.content):
                self.failures[name] = "its masked answer has the wrong shape"
            else:
                usable.append(reply)
                self.summed |= {name} if collecting else set()
        self.failures |= dict.fromkeys(silent, "no reply")
        return usable

    def _fits(self, content: RecordDict) -> bool:
        try:
            masked = cast(list[bytes], content[RECORD_KEY_CONFIGS][Key.MASKED_PARAMETERS])
            return [bytes_to_ndarray(one).shape for one in masked] == [(1,), (3, self._size)]
        except (KeyError, *MALFORMED):
            return False


class _Collector(FedAvg):
    def __init__(self, grid: Grid, nodes: Iterable[int]) -> None:
        super().__init__()
        self._proxies = [GridClientProxy(node, grid, grid.run.run_id) for node in nodes]
        self.total: Array | None = None

    def configure_fit(self, *_: Any, **__: Any) -> list[tuple[ClientProxy, FitIns]]:
        return [(proxy, FitIns(Parameters([], ""), {})) for proxy in self._proxies]

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: Any
    ) -> tuple[None, dict[str, Any]]:
        [mean] = parameters_to_ndarrays(results[0][1].parameters)
        self.total = np.rint(mean * len(results))
        return None, {}
