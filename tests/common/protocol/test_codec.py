"""Requests and replies come back from their records as they went in."""

import numpy as np
import pytest
from helpers import assert_same, contribution

from fedmeadow.common.arrays import Layout
from fedmeadow.common.protocol import codec, wire
from fedmeadow.common.protocol.frozen import FrozenArrays
from fedmeadow.common.protocol.messages import (
    EvaluateRequest,
    QueryRequest,
    ReleaseRequest,
    TrainReply,
    TrainRequest,
)
from fedmeadow.common.protocol.packing import pack, unpack

MODEL = {"backbone.w": np.ones((2, 3), np.float32), "head.count": np.array(7)}
COMMON = {"model": MODEL, "round": 3, "variant": "cnn@0.5", "state_version": 2, "parts": '{"a":{}}'}


def over_the_wire(content):
    return unpack(pack({"a": content}))["a"]


@pytest.mark.parametrize(
    "request_",
    [
        TrainRequest(**COMMON, payloads={"a/x": np.zeros(2)}, evaluate_first=True),
        EvaluateRequest(model=MODEL),
        QueryRequest(**COMMON, question="signs", reply_bytes=16),
        ReleaseRequest(**COMMON, added=["power"], replaced=MODEL, pooled={"counts": np.ones(2)}),
    ],
    ids=lambda request: request.kind,
)
def test_a_request(request_):
    content = over_the_wire(codec.RequestEncoder(FrozenArrays()).encode(request_))
    back = codec.RequestDecoder().decode(request_.kind, content, {})
    assert type(back) is type(request_)
    for name, value in vars(request_).items():
        if isinstance(value, dict):
            assert_same(getattr(back, name), value)
        else:
            assert getattr(back, name) == value


def test_a_delta_loses_no_bit_that_a_float32_difference_would():
    origin, trained = {"w": np.float32([1e8, 0.1])}, {"w": np.float32([0.001, 0.3])}
    sent = contribution("a", trained, origin, 5, {"train_loss": 0.5}, {"m/s": np.ones(2)})
    content = over_the_wire(codec.encode_reply(TrainReply(sent)))
    back = codec.decode_train_reply("a", content, origin, Layout.guess(origin)).contribution
    exact = [float(new) - float(old) for new, old in zip(trained["w"], origin["w"], strict=True)]
    assert back.delta["w"].tolist() == exact != (trained["w"] - origin["w"]).tolist()
    assert (back.weight, back.metrics["train_loss"]) == (5, 0.5)
    assert_same(back.statistics, sent.statistics)


def test_frozen_arrays_that_a_server_changes_get_another_digest():
    frozen, copy = FrozenArrays(["backbone.w"]), {k: a.copy() for k, a in MODEL.items()}
    models = [MODEL, copy | {"head.count": np.array(8)}, MODEL | {"backbone.w": np.zeros((2, 3))}]
    digests = [frozen.split(model)[1][wire.FROZEN_DIGEST]["digest"] for model in models]
    assert digests[0] == digests[1] != digests[2]
    assert list(frozen.split(MODEL)[0]) == ["head.count"]
