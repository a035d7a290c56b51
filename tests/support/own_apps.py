"""A user's own Flower app on small made-up data, to which tests attach the methods."""

import inspect
from functools import partial

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn
from torch.nn import functional as F

from fedmeadow.client import attach, wrap_model
from fedmeadow.server.grids.inline import InlineGrid

# Each node's examples of each class. The last class is rare, and no node alone has five of it.
COUNTS = [[90, 6, 3], [60, 20, 2], [80, 0, 3]]
CENTRES = 1.6 * torch.eye(3, 6)


class Net(nn.Module):
    """Its head is not its last attribute."""

    def __init__(self, bias=True):
        super().__init__()
        self.out = nn.Linear(12, 3, bias=bias)
        self.hidden = nn.Linear(6, 12)

    def features(self, inputs):
        return self.hidden(inputs).relu()

    def forward(self, inputs):
        return self.out(self.features(inputs))


def examples(counts, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    labels = labels[torch.randperm(len(labels), generator=generator)]
    return CENTRES[labels] + 0.7 * torch.randn(len(labels), 6, generator=generator), labels


def batches_of(number, counts=COUNTS):
    inputs, labels = examples(counts[number], seed=number)
    return list(zip(inputs.split(16), labels.split(16), strict=True))


def load_data(context):
    return batches_of(context.node_config["partition-id"])


def train(net, batches):
    net = wrap_model(net)
    optimiser = torch.optim.SGD(net.parameters(), lr=0.1)
    for inputs, labels in batches:
        optimiser.zero_grad()
        (F.cross_entropy(net(inputs), labels) + net.extra_loss(labels)).backward()
        optimiser.step()


def balanced_accuracy(net):
    inputs, labels = examples([200, 200, 200], seed=99)
    return (net.eval()(inputs).argmax(1) == labels).float().mean().item()


def loaded(model, arrays):
    net = model()
    net.load_state_dict(arrays.to_torch_state_dict())
    return net


def add_handlers(app, model=Net, data=load_data, loop=train):
    def received(message, context):
        takes_context = "context" in inspect.signature(model).parameters
        factory = partial(model, context) if takes_context else model
        return loaded(factory, message.content["arrays"])

    @app.train()
    def fit(message, context):
        net = received(message, context)
        batches = list(data(context))
        loop(net, batches)
        metrics = MetricRecord({"num-examples": sum(len(labels) for _, labels in batches)})
        metrics["train_loss"] = 1.0 + context.node_config["partition-id"]
        content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        accuracy = balanced_accuracy(received(message, context))
        metrics = MetricRecord({"num-examples": 600, "accuracy": accuracy})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def attached_app(model=Net, data=load_data, loop=train, **terms):
    app = add_handlers(ClientApp(), model, data, loop)
    return attach(app, model=model, data=data, device="cpu", **terms)


class RecordingGrid(InlineGrid):
    """It keeps each message that a node was sent, with its reply."""

    def __init__(self, app, nodes=3):
        super().__init__(app, nodes)
        self.calls = []

    def _call(self, message):
        reply = super()._call(message)
        self.calls.append((message, reply))
        return reply

    @property
    def has_trained(self):
        return any(message.metadata.message_type == "train" for message, _ in self.calls)

    @property
    def contexts(self):
        return list(self._contexts.values())


def initial(model=Net):
    torch.manual_seed(0)
    return ArrayRecord(model().state_dict())
