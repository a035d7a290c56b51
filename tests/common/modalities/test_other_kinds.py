"""Training and scoring know neither images nor single labels."""

import numpy as np
import torch
from helpers import plain_plan
from torch import nn
from torch.nn import functional as F

from fedmeadow.client.scoring.scorer import judge
from fedmeadow.common.modalities.inputs import Inputs
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.models.outputs import probe
from fedmeadow.common.tasks.classification.multi_label import MultiLabel
from fedmeadow.common.training.loop import train


class Joined(nn.Module):
    def forward(self, rows):
        return torch.cat([rows[:, :1], F.one_hot(rows[:, 1].long(), 2).float()], 1)


class Rows(Inputs):
    chunk = 7

    def preprocessing(self):
        return Joined()

    def probes(self):
        return torch.zeros(1, 2)


def test_rows_of_a_new_kind_with_several_labels_each_train_and_are_scored():
    numbers, category = torch.linspace(-3, 3, 40)[:, None], torch.arange(40) % 2
    targets = torch.stack([numbers[:, 0] > 0, category == 1], 1).float()
    examples = Examples(torch.cat([numbers, category[:, None]], 1), targets)
    model = Classifier(Rows(), nn.Identity(), nn.Linear(3, 2))
    model.task, plan = MultiLabel("ab"), plain_plan(batch_size=8, epochs=60, lr=1.0)
    plan.criterion, plan.augment = model.task.criterion, True
    train(model, examples, plan)
    outcomes = judge(model, examples[::3])
    np.testing.assert_array_equal(outcomes.answers, targets[::3])
    assert (outcomes.terms.mean(), probe(model).shape) == (1, (1, 2))
