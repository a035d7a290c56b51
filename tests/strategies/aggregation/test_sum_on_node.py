"""A node that adds up its clients' models changes nothing that a run records."""

import pytest
from helpers import metrics, quick_run

from fedmeadow.client.numpy_client import MeadowClient
from fedmeadow.strategies.aggregation.aggregator import Aggregation

SETTINGS = {"model.name": "convnet", "data.limit": 300, "partition.clients": 7}


@pytest.mark.parametrize("method", ["fedavg", "fedloge+fedavgm"])
def test_with_batchnorm_and_a_client_that_diverges(tmp_path, monkeypatch, method):
    fit, add, folded = MeadowClient.fit, Aggregation.add_folded, []

    def diverging(client, parameters, config):
        arrays, examples, results = fit(client, parameters, config)
        if client._site.name == "client-3":
            arrays[0][:] = float("nan")
        return arrays, examples, results

    monkeypatch.setattr(MeadowClient, "fit", diverging)
    monkeypatch.setattr(Aggregation, "add_folded", lambda *args: folded.append(add(*args)))
    runs = {"folded": {}, "whole": {"faults.deadline": 600}}  # a deadline sends each alone
    for name, changes in runs.items():
        quick_run(tmp_path / name, SETTINGS | changes | {"method": method})
        assert len(folded) == 3 * 6
    models = [(tmp_path / name / "model.safetensors").read_bytes() for name in runs]
    assert models[0] == models[1]
    lines = [[line | {"seconds": 0, "bytes_up": 0} for line in metrics(tmp_path / n)] for n in runs]
    assert lines[0] == lines[1]
    assert "NaN" in lines[0][0]["failures"]["client-3"]
    first = metrics(tmp_path / "folded")[0]
    assert first["bytes_up"] == metrics(tmp_path / "whole")[0]["bytes_up"] * 6 // 7
