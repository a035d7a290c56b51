"""A node that adds up its clients' models changes nothing that a run records."""

from dataclasses import replace

import pytest
from helpers import metrics, quick_run

from fedmeadow.client.numpy_client import MeadowClient
from fedmeadow.common.errors import RunError
from fedmeadow.common.protocol.codec import encode_reply
from fedmeadow.common.protocol.messages import TrainReply
from fedmeadow.common.training import loop
from fedmeadow.common.training.device_sum import DeviceSum
from fedmeadow.strategies.aggregation.aggregator import Aggregation

SETTINGS = {"model.name": "convnet", "data.limit": 300, "partition.clients": 7}


@pytest.mark.parametrize("method", ["fedavg", "fedloge+fedavgm"])
@pytest.mark.exhaustive
def test_with_batchnorm_and_a_client_that_diverges(tmp_path, monkeypatch, method):
    train, add, summed = MeadowClient.train, Aggregation.add, []

    def spoiling(model, examples, plan):
        trained = loop.train(model, examples, plan)
        next(model.parameters()).data[:] = float("nan")
        return trained

    def diverging(client, request, _trainer, *total):
        return train(client, request, spoiling if client._data.name == "client-3" else None, *total)

    def counting(aggregation, contribution, partial_sum):
        add(aggregation, contribution, partial_sum)
        if partial_sum:
            summed.append(contribution.client)

    monkeypatch.setattr(MeadowClient, "train", diverging)
    monkeypatch.setattr(Aggregation, "add", counting)
    runs = {"summed": {}, "whole": {"faults.deadline": 600}}  # a deadline sends each alone
    for name, changes in runs.items():
        quick_run(tmp_path / name, SETTINGS | changes | {"method": method})
        assert len(summed) == 3 * 6
    models = [(tmp_path / name / "model.safetensors").read_bytes() for name in runs]
    assert models[0] == models[1]
    lines = [[line | {"seconds": 0, "bytes_up": 0} for line in metrics(tmp_path / n)] for n in runs]
    assert lines[0] == lines[1]
    assert "NaN" in lines[0][0]["failures"]["client-3"]
    first = metrics(tmp_path / "summed")[0]
    assert first["bytes_up"] == pytest.approx(
        metrics(tmp_path / "whole")[0]["bytes_up"] * 6 / 7, rel=0.01
    )


def test_a_sum_that_could_not_take_a_model_is_never_used(tmp_path, monkeypatch):
    add = DeviceSum.add

    def failing_once(*_):
        monkeypatch.setattr(DeviceSum, "add", add)
        raise MemoryError("no room for the sum")

    monkeypatch.setattr(DeviceSum, "add", failing_once)
    with pytest.raises(RunError, match="no room for the sum"):
        quick_run(tmp_path)


def test_a_sum_that_includes_a_refused_reply_is_never_used(tmp_path, monkeypatch):
    def boasting(reply):
        own = reply.contribution
        is_boaster = own.client == "client-3"
        return encode_reply(TrainReply(replace(own, samples=999)) if is_boaster else reply)

    monkeypatch.setattr("fedmeadow.client.training.node_sum.encode_reply", boasting)
    with pytest.raises(RunError, match="sum includes client-3"):
        quick_run(tmp_path)
