"""What a client would have without the federation: the same start, trained on its own data."""

from fedmeadow.client.scorer import logits_of
from fedmeadow.client.worker import ClientData
from fedmeadow.common.arrays import Array
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.seeds import derive_seed
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.scoring import Outputs
from fedmeadow.common.training.loop import learning_rate, train
from fedmeadow.common.training.plan import Plan
from fedmeadow.strategies.contract.views import count_classes


def train_alone(
    client: ClientData, model: Classifier, joint: Decision, tested: Array
) -> Outputs | None:
    """Train `model` for as many rounds, and return its outputs on the client's test examples.

    `joint` is the released model's decision, and `tested` are all clients' test examples of each
    class. It returns None if the training diverged.
    """
    experiment = client.worker.experiment
    examples = client.examples("train")
    # Texts have no rounds by default, and a head of one epoch would make joining look too good.
    rounds = experiment.rounds or model.spec.modality.settings.rounds_to_train or 1
    augment = experiment.data.augment
    for number in range(1, rounds + 1):
        plan = Plan(
            experiment.train.changed(lr=learning_rate(experiment.train, number, rounds)),
            derive_seed(experiment.seed, "alone", number, client.name),
            augment=augment != "none",
            augmentation="crop-flip" if augment == "none" else augment,
            criterion=model.task.criterion,
        )
        train(model, examples, plan)
    decision = model.task.own_decision(joint, examples.labels, tested)
    if decision.is_balanced:
        model.shift(-count_classes(examples.labels, model.task.outputs).clamp(min=1).log())
    held = model.task.held_outputs(examples.labels)
    if held is not None:
        model.mask(held)
    try:
        logits = logits_of(model, client.examples("test"))
    except RunError:
        return None
    return client.outputs("test", logits, decision)
