"""What the methods that work on heads share."""

from torch import Tensor, nn
from torch.nn import functional as F

from fedmeadow.common.arrays import Arrays, nest, unnest, without
from fedmeadow.common.device import seeded
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import HEAD, Classifier, tukey
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.models.heads import as_linear, head_for
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import Batch, Plan, Tensors, Trained
from fedmeadow.strategies.contract.part import NEEDS_OUR_CLIENTS
from fedmeadow.strategies.contract.views import Local

NEW_CLIENT_EPOCHS = 5
PRIVATE_HEAD = "private."  # among a plan's parameters


def linear_head(method: str, model: Arrays) -> Arrays:
    """Return the model's head as a weight and any bias, or refuse `method` if it has none."""
    head = unnest(HEAD, model)
    if not head:
        raise InputError(NEEDS_OUR_CLIENTS.format(method))
    return as_linear(head)


def with_head(model: Arrays, head: Arrays) -> Arrays:
    """Return the model with another head."""
    return without((HEAD,), model) | nest(HEAD, head)


def private_head(local: Local) -> nn.Module:
    """Return the linear head in `local.private`, or a fresh one, and add it to the plan."""
    if local.private:
        head = head_for(local.private).to(local.examples.device)
    else:
        shared = local.model.head
        assert isinstance(shared, nn.Linear)
        with seeded(local.plan.seed):
            head = nn.Linear(shared.in_features, shared.out_features, shared.bias is not None)
        head.to(local.examples.device)
    local.plan.parameters |= nest(PRIVATE_HEAD, dict(head.named_parameters()))
    return head


def detached_logits(parameters: Tensors, head: str, batch: Batch) -> Tensor:
    """Return a linear head's logits, through which no gradient reaches the backbone."""
    bias = parameters.get(f"{head}bias")
    return F.linear(batch.features.detach(), parameters[f"{head}weight"], bias)


def log_counts(local: Local) -> Tensor:
    """Return balanced softmax's offset. An absent class counts as 1, so that a loss remains."""
    return local.class_counts().clamp(min=1).log()


def head_inputs(local: Local) -> Examples:
    """Return the client's examples as the head sees them, from the frozen backbone."""
    model = local.model
    features = model.features_of(local.examples)
    inputs = features if model.power is None else tukey(features, model.power)
    return Examples(inputs, local.examples.labels)


def train_head(local: Local, epochs: int, offset: Tensor | None = None) -> Trained:
    """Train the head alone on the task's loss. The backbone and its statistics do not change."""
    settings = local.plan.settings.changed(epochs=epochs, steps=0, precision="fp32")
    plan = Plan(settings, local.plan.seed, offset=offset, criterion=local.model.task.criterion)
    return train(Classifier.on_features(local.model.head), head_inputs(local), plan)


def plain_plan(local: Local, epochs: int) -> Plan:
    """Return the client's usual plan, without what other parts have added to it."""
    plan = local.plan
    criterion = local.model.task.criterion
    settings = plan.settings.changed(epochs=epochs, steps=0)
    policy = plan.augmentation
    return Plan(settings, plan.seed, plan.augment, criterion=criterion, augmentation=policy)
