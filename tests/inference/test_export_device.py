"""A model is exported from wherever its owner keeps it."""

import numpy as np
import onnxruntime
import torch
from helpers import random_examples, tiny_model
from torch import nn

from fedmeadow import api


class OnCard(nn.Module):
    """Stands for a layer on a GPU: it refuses the CPU's tensors until it is moved there."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1, device="meta"))

    def _apply(self, move, recurse=True):
        self.scale = nn.Parameter(move(torch.ones(1)))
        return self

    def forward(self, inputs):
        if inputs.device != self.scale.device:
            raise RuntimeError("Expected all tensors to be on the same device")
        return inputs * self.scale


def test_a_model_on_the_card_is_exported_and_stays_there(tmp_path):
    model = tiny_model().eval()
    images = random_examples(4).inputs
    expected = model(images).detach().numpy()
    layer = OnCard()
    model.preprocessing = nn.Sequential(layer, model.preprocessing)

    api.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(["logits"], {"images": images.numpy()})
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    assert layer.scale.is_meta
