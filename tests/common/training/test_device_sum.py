import numpy as np
import pytest
import torch

from fedmeadow.client.training.node_sum import NodeSum
from fedmeadow.common.arrays import Layout, Role
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.contribution import Contribution, Delta
from fedmeadow.common.protocol.messages import TrainReply
from fedmeadow.common.sums import ExactSum
from fedmeadow.common.training.device_sum import DeviceSum

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e6])
def test_a_sum_on_the_device_has_the_servers_bits(scale, device):
    rng = np.random.default_rng(0)
    shapes = {"filters": (40, 30, 7, 7), "empty": (0, 3), "scalar": (), "bias": (9,)}
    origin, *terms = (
        {name: np.array(scale * rng.standard_normal(shape), "f4") for name, shape in shapes.items()}
        for _ in range(6)
    )
    tensors = [{name: torch.tensor(a, device=device) for name, a in t.items()} for t in terms]
    for each in tensors[::2]:
        each["filters"] = each["filters"].contiguous(memory_format=torch.channels_last)
    weights = [997, 998, 999, 1000, 1001]
    on_server = ExactSum()
    for term, weight in zip(terms, weights, strict=True):
        for name in shapes:
            on_server.add_difference(name, term[name], origin[name], weight)
    on_device = DeviceSum(tensors[0], origin, 3)
    for chunk in (slice(0, 3), slice(3, 5)):
        for row, each in enumerate(tensors[chunk]):
            on_device.rows.put(row, each)
        on_device.add(weights[chunk], 6 * scale)
    merged = ExactSum()
    merged.merge(on_device.words())
    np.testing.assert_equal(merged.total(), on_server.total())


@pytest.mark.parametrize("device", DEVICES)
def test_a_client_that_diverged_is_refused_and_leaves_no_trace_in_the_sum(device):
    origin = {"weight": np.ones(4, "f4"), "count": np.array(10)}
    layout = Layout({"weight": Role.TRAINABLE, "count": Role.COUNTER})

    total = NodeSum(wire.to_record(origin), 3)
    for client, value, count in [("a", 2.0, 13), ("b", np.nan, 99), ("c", 4.0, 12)]:
        reply = TrainReply(Contribution(client, Delta({}, origin, layout), samples=5, weight=5))
        weight = torch.full((4,), value, device=device)
        trained = {"weight": weight, "count": torch.tensor(count, device=device)}
        total.add(reply, trained, weight[0] / 2)
    replies = total.replies()
    assert "'weight' holds NaN" in str(replies["b"])
    assert [replies[client][wire.METRICS]["train_loss"] for client in "ac"] == [1.0, 2.0]
    assert replies["a"][wire.SUMMED]["clients"] == ["a", "c"]
    words = wire.from_record(replies["a"][wire.PARTIAL_SUM])
    merged = ExactSum()
    merged.merge(words)
    assert merged.total()["weight"].tolist() == [5 * 1 + 5 * 3] * 4
    assert words["counters/count"] == 3
