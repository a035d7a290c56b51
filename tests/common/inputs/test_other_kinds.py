"""Training and scoring know neither images nor single labels."""

import numpy as np
import torch
from helpers import plain_plan
from torch import nn
from torch.nn import functional as F

from fedmeadow.client.scorer import predict
from fedmeadow.common.inputs.examples import Examples
from fedmeadow.common.inputs.kind import Inputs
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.outputs import probe
from fedmeadow.common.tasks.task import Outcomes, Task
from fedmeadow.common.training.loop import train


class Joined(nn.Module):
    def forward(self, rows):
        return torch.cat([rows["numbers"], F.one_hot(rows["category"], 2).float()], 1)


class Rows(Inputs):
    chunk = 7

    def preprocessing(self):
        return Joined()

    def probes(self):
        return {"numbers": torch.zeros(1, 1), "category": torch.zeros(1, dtype=torch.int64)}


class Findings(Task):
    outputs, criterion = 2, staticmethod(F.binary_cross_entropy_with_logits)
    count_scores = read_scores = strata = None

    def probabilities(self, logits):
        return logits.sigmoid()

    def judge(self, logits, targets):
        labels, said = targets.numpy() > 0, logits.numpy() > 0
        losses = self.criterion(logits, targets, reduction="none").mean(1).numpy()
        return Outcomes(labels, said, (labels == said).mean(1), losses)


def test_named_tensors_with_several_labels_each_train_and_are_scored():
    numbers, category = torch.linspace(-3, 3, 40)[:, None], torch.arange(40) % 2
    targets = torch.stack([numbers[:, 0] > 0, category == 1], 1).float()
    examples = Examples({"numbers": numbers, "category": category}, targets)
    model = Classifier(Rows(), nn.Identity(), nn.Linear(3, Findings.outputs))
    model.task, plan = Findings(), plain_plan(batch_size=8, epochs=60, lr=1.0)
    plan.criterion, plan.augment = model.task.criterion, True
    train(model, examples, plan)
    outcomes = predict(model, examples[::3])
    np.testing.assert_array_equal(outcomes.predictions, targets[::3])
    assert (outcomes.accuracy, probe(model).shape) == (1, (1, 2))
