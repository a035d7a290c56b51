"""What a round of pfl's benchmark asks of a card, with narrower layers and smaller images."""

from contextlib import suppress

import numpy as np
import pytest
from timing import WORKLOADS
from torch import nn

from fedmeadow import api

pytestmark = pytest.mark.gpu


def narrow_net(num_classes, in_channels):
    return nn.Sequential(
        *(nn.Conv2d(in_channels, 2, 3), nn.ReLU(), nn.Conv2d(2, 2, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten(), nn.Linear(2 * 2 * 2, 8)),
        *(nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, num_classes)),
    )


def test_a_round_makes_at_most_1000_calls_and_10_waits(tmp_path, counting):
    images = np.random.default_rng(0).integers(0, 256, (10_200, 8, 8, 3), dtype=np.uint8)
    labels = np.arange(10_200) % 10
    splits = {"x_train": images[200:], "y_train": labels[200:]}
    np.savez(tmp_path / "images.npz", x_test=images[:200], y_test=labels[:200], **splits)
    # Fifty clients of fifty images, most of which are new to the card in each round.
    changes = {"data.source": str(tmp_path / "images.npz"), "data.image-size": 8}
    changes |= {"partition.clients": 200, "train.fraction": 0.25, "train.precision": "fp32"}
    changes |= {"model.name": "test_round_counts:narrow_net", "evaluate.every": 0}
    totals = []

    def note_totals(event):
        if event["event"] == "round":
            totals.append([counts.calls.total(), counts.waits.total(), counts.replays])
        if len(totals) == 2:
            raise KeyboardInterrupt

    with counting() as counts, suppress(KeyboardInterrupt):
        api.run(
            WORKLOADS / "pfl.toml",
            changes,
            out=tmp_path / "run",
            engine="inline",
            report=note_totals,
        )
    calls, waits, replays = np.subtract(totals[1], totals[0])
    assert replays == 250
    assert calls <= 1000
    assert waits <= 10
