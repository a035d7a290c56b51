"""An ordinary ClientApp. All that FedPW needs of it is `train_loss` among its metrics."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits
from torch import Tensor, nn

app = ClientApp()


def make_model() -> nn.Module:
    """Return a small network for the 8 by 8 digits."""
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))


def receive(message: Message, context: Context, test: bool) -> tuple[nn.Module, Tensor, Tensor]:
    """Return the message's model, and this node's digits. The first node's scanner is noisy."""
    model = make_model()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    node, nodes = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    images, labels = (torch.tensor(array[node::nodes]) for array in load_digits(return_X_y=True))
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    images = images.float() / 16 + (0.3 if node == 0 else 0.0) * noise
    chosen = (torch.arange(len(labels)) % 5 == 0) == test
    return model, images[chosen], labels[chosen]


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train for one epoch, and reply with the weights and the loss."""
    model, images, labels = receive(message, context, test=False)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    losses = []
    for batch in torch.randperm(len(labels)).tensor_split(max(len(labels) // 16, 1)):
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    metrics = MetricRecord({"num-examples": len(labels), "train_loss": sum(losses) / len(losses)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Reply with the accuracy on this node's test digits."""
    model, images, labels = receive(message, context, test=True)
    accuracy = (model.eval()(images).argmax(1) == labels).float().mean().item()
    metrics = MetricRecord({"num-examples": len(labels), "accuracy": accuracy})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
