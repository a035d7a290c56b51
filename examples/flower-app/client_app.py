"""An ordinary ClientApp, to which FedMeadow's client halves are attached."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from mixed import model_for
from task import Net, load_data, test, train
from torch.utils.data import DataLoader

from fedmeadow.client import attach

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

app = ClientApp()


def loaders(context: Context) -> tuple[DataLoader, DataLoader]:
    """Return this node's batches for training and for testing."""
    return load_data(
        context.node_config["partition-id"],
        context.node_config["num-partitions"],
        context.run_config["batch-size"],
        context.run_config["seed"],
        context.run_config["held-out"],
    )


def score(model: Net, context: Context) -> dict[str, float]:
    """Return a model's accuracy on this node's own mix of digits."""
    _, testloader = loaders(context)
    return {"accuracy": test(model, testloader, DEVICE), "num-examples": len(testloader.dataset)}


@app.train()
def train_model(message: Message, context: Context) -> Message:
    """Train the message's model, and reply with its weights and its loss."""
    model = model_for(context)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    trainloader, _ = loaders(context)
    epochs = context.run_config["local-epochs"]
    loss = train(model, trainloader, epochs, message.content["config"]["lr"], DEVICE)
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(trainloader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate_model(message: Message, context: Context) -> Message:
    """Reply with the score of the message's model."""
    model = model_for(context)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return Message(RecordDict({"metrics": MetricRecord(score(model, context))}), reply_to=message)


attach(app, model=model_for, data=lambda context: loaders(context)[0], personal=score)
