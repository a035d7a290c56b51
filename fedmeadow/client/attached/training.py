"""Methods inside a user's own training loop, which reach it through `wrap_model`."""

from collections.abc import Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, cast

import torch
from flwr.app import Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from torch import Tensor, nn

from fedmeadow.client.attached.node import AttachedNode, Attachment
from fedmeadow.client.attached.private import load_private, save_private
from fedmeadow.common.arrays import Arrays, nest, unnest
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import HEAD
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.messages import TrainRequest
from fedmeadow.common.text import some
from fedmeadow.common.training.plan import Batch, Plan, Tensors
from fedmeadow.strategies.contract.roles import TrainsInAnyLoop
from fedmeadow.strategies.contract.views import Local
from fedmeadow.strategies.registry import parts_from_json

_PAYLOADS = "payloads"  # the record with what the methods' server halves send

# The round whose handler is running, if a method has a hand in it.
_ROUND: ContextVar["_Round | None"] = ContextVar("fedmeadow_round", default=None)


class WrappedModel(nn.Module):
    """Your module for one round of training, as `wrap_model` returns it.

    Its `parameters` include those that the method adds, such as FedLoGe's private head. Its
    `state_dict` is your module's alone, so those never leave the node.

    Attributes:
        module: Your module, which is trained in place.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the output on which to compute your usual loss."""
        return self.module(*args, **kwargs)

    def extra_loss(self, labels: Tensor) -> Tensor:
        """Return what the method adds to the loss of the last batch, or zero if it adds nothing.

        Args:
            labels: That batch's labels.
        """
        return torch.zeros((), device=labels.device)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return your module's `state_dict`."""
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load a `state_dict` into your module."""
        return self.module.load_state_dict(*args, **kwargs)


def wrap_model(module: nn.Module) -> WrappedModel:
    """Return your module as the round's method wants it trained.

    Call it in your train handler, before you make the optimiser, and add `extra_loss` to your loss.
    Under a Strategy such as FedAvg, and outside Flower, the wrapper changes nothing.

    Args:
        module: The model that you are about to train.

    Examples:
        >>> net = wrap_model(net)
        >>> optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        >>> loss = criterion(net(images), labels) + net.extra_loss(labels)
    """
    if isinstance(module, WrappedModel):
        return module
    round_ = _ROUND.get()
    return round_.wrap(module) if round_ else WrappedModel(module)


class _PlannedModel(WrappedModel):
    """It follows a plan's classifier and loss terms. The user's loop decides all else."""

    def __init__(self, module: nn.Module, head: str, plan: Plan) -> None:
        super().__init__(module)
        self._added = nn.ParameterList(plan.parameters.values())
        self._head_name = head
        self._plan = plan
        self._last: tuple[Tensor, Tensor] | None = None  # the features and the logits
        self._added_at_first = [parameter.detach().clone() for parameter in self._added]
        self._has_added_loss = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.module.get_submodule(self._head_name).register_forward_hook(self._classify):
            return self.module(*args, **kwargs)

    def extra_loss(self, labels: Tensor) -> Tensor:
        if self._last is None:
            raise InputError("extra_loss comes after the wrapped model has run on the batch.")
        features, logits = self._last
        parameters = self._parameters_by_name()
        # The loop may have moved the module alone, or have run it under autocast.
        weight = parameters[f"{HEAD}weight"]
        self._added.to(weight)
        features = features.to(weight)
        labels = labels.to(features.device)
        if labels.shape == (len(features), 1):
            labels = labels[:, 0]
        if labels.ndim == 1:  # otherwise they are probabilities, as after mixup
            labels = labels.long()
        batch = Batch(features, labels, features, logits, parameters)
        self._has_added_loss = True
        return sum((term(batch) for term in self._plan.terms), super().extra_loss(labels))

    def _check_was_followed(self, methods: str) -> None:
        """Raise InputError if the user's loop has left some of the plan out."""
        if self._last is None:
            raise InputError(
                f"{methods} needs the loop to run the wrapped model: `net = wrap_model(net)`."
            )
        if self._plan.terms and not self._has_added_loss:
            raise InputError(
                f"{methods} needs its own terms in the loss. Add `+ net.extra_loss(labels)` to it."
            )
        pairs = zip(self._added, self._added_at_first, strict=True)
        if self._added and all(torch.equal(now.to(first), first) for now, first in pairs):
            raise InputError(
                f"The optimiser did not train the parameters that {methods} adds. Make it after "
                "`net = wrap_model(net)`, from `net.parameters()`."
            )

    def _classify(self, head: nn.Linear, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        features = args[0].reshape(-1, head.in_features)
        classify = self._plan.classify
        logits = classify(features) if classify else output.reshape(len(features), -1)
        self._last = features, logits
        return logits.reshape(output.shape)

    def _parameters_by_name(self) -> Tensors:
        head = self.module.get_submodule(self._head_name)
        return nest(HEAD, dict(head.named_parameters())) | self._plan.parameters


class _Round:
    """One training message, whose `parts` act once the user's handler has wrapped its model."""

    def __init__(
        self, node: AttachedNode, request: TrainRequest, parts: list[TrainsInAnyLoop]
    ) -> None:
        self._node = node
        self._request = request
        self._parts = parts
        self._views: dict[str, Local] = {}
        self._training = ExitStack()
        self._wrapped: _PlannedModel | None = None

    def wrap(self, module: nn.Module) -> WrappedModel:
        """Let the methods make their plan. A loop may wrap its model anew for each epoch."""
        if self._wrapped:
            if self._wrapped.module is not module:
                raise InputError("wrap_model was given two models in one round. Wrap only one.")
            return self._wrapped
        node = self._node
        name = node.head_name
        head = module.get_submodule(name)
        nothing = next(head.parameters()).new_zeros(0)
        local = node.view(head, Examples(nothing, nothing.long()), self._request)
        private = load_private(node.context, self._request.state_version)
        for part in self._parts:
            prefix = f"{part.name}/"
            received = unnest(prefix, self._request.payloads)
            view = replace(local, received=received, private=unnest(prefix, private))
            self._training.enter_context(part.training(view))
            self._views[prefix] = view
        self._wrapped = _PlannedModel(module, name, local.plan)
        return self._wrapped

    def finish(self) -> None:
        """Keep the methods' private arrays, unless the handler has not followed them."""
        methods = some(f"'{part.name}'" for part in self._parts)
        if self._wrapped is None:
            raise InputError(
                f"{methods} acts inside the training loop. Before you make the optimiser, add "
                "`net = fedmeadow.client.wrap_model(net)`, and add `net.extra_loss(labels)` to "
                "the loss."
            )
        self._wrapped._check_was_followed(methods)
        self._training.close()
        private: Arrays = {}
        for prefix, view in self._views.items():
            private |= nest(prefix, view.private)
        request = self._request
        save_private(self._node.context, request.round, private, request.state_version)


def train_with_methods(
    attachment: Attachment, message: Message, context: Context, call_next: ClientAppCallable
) -> Message:
    """Run the user's train handler, with the methods that the message names ready to be wrapped."""
    config = _our_config(message.content)
    parts = parts_from_json(config["parts"]) if config else []
    in_loop = [part for part in parts if isinstance(part, TrainsInAnyLoop)]
    if not in_loop:
        return call_next(message, context)
    request = TrainRequest(
        model={},
        round=config[wire.ROUND],
        state_version=config["state-version"],
        payloads=wire.from_record(message.content.array_records.get(_PAYLOADS)),
    )
    # The handler and its mods get the one ArrayRecord that any Strategy sends.
    message.content.pop(_PAYLOADS, None)
    round_ = _Round(AttachedNode(attachment, context), request, in_loop)
    token = _ROUND.set(round_)
    try:
        reply = call_next(message, context)
    finally:
        _ROUND.reset(token)
    if not reply.has_error():
        round_.finish()
    return reply


def _our_config(content: RecordDict) -> Mapping[str, Any]:
    """Return the config of a message from one of our Strategies, whatever its record is called."""
    for record in content.config_records.values():
        if "parts" in record and "state-version" in record:
            return cast(Mapping[str, Any], record)
    return {}
