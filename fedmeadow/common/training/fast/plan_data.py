"""A plan taken apart: the code that clients share, and each one's own named tensors."""

from dataclasses import is_dataclass, replace
from inspect import isfunction

from torch import Tensor, nn

from fedmeadow.common.arrays import nest, unnest
from fedmeadow.common.models.classifier import Classifier, trainable
from fedmeadow.common.models.modes import Scale, forward_hooks
from fedmeadow.common.training.plan import (
    FixedHead,
    GradientTerm,
    Plan,
    Tensors,
    Term,
    WeightedLoss,
)


def obstacle(model: Classifier, plan: Plan) -> str | None:
    """Return the reason why only the eager step can run this plan, or None if any step can."""
    pieces = [*plan.terms, *plan.corrections]
    if not all(
        isinstance(piece, Term | GradientTerm) and _is_fixed(piece.function) for piece in pieces
    ):
        return "a method adds a closure to the step"
    if not (plan.classify is None or isinstance(plan.classify, FixedHead)):
        return "a method classifies by a function of its own"
    if not (isinstance(plan.criterion, WeightedLoss) or _is_fixed(plan.criterion)):
        return "the loss is a closure or an object, and no plain function"
    named = named_parameters(model, plan)
    has_forward_hooks = not all(isinstance(hook, Scale) for _, hook in forward_hooks(model))
    if has_forward_hooks or _has_backward_hooks(model, named):
        return "the model has hooks"
    if model.power is not None or model.offset is not None:
        return "the model has been finished"
    if any(term.tensors.keys() - named.keys() for term in gradient_terms(plan)):
        return "a GradientTerm names no parameter"  # the eager step says which
    known = set(map(id, named.values()))
    if any(id(parameter) not in known for group in plan.groups for parameter in group):
        return "a method trains a parameter that is not in `plan.parameters`"
    if plan.settings.precision == "fp16":
        return "fp16 scales its loss"
    return None


def signature(model: Classifier, plan: Plan) -> object:
    """Return a value that is equal for plans that differ only in values, rate and length."""
    tensors = {**client_tensors(plan), **nest("parameters/", plan.parameters)}
    return (
        plan.settings.changed(lr=1.0, epochs=1, steps=0),
        WeightedLoss if "criterion" in tensors else plan.criterion,
        plan.ascent,
        [(piece.function, getattr(piece, "weight", None)) for piece in _pieces(plan).values()],
        {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()},
        group_names(model, plan),
        forward_hooks(model),
    )


def named_parameters(model: Classifier, plan: Plan) -> dict[str, nn.Parameter]:
    """Return the model's parameters and the plan's, by name."""
    return dict(model.named_parameters()) | plan.parameters


def group_names(model: Classifier, plan: Plan) -> list[list[str]]:
    """Return the names of the parameters that train, in the groups that are clipped together."""
    names = {id(parameter): name for name, parameter in named_parameters(model, plan).items()}
    return [[names[id(weight)] for weight in group] for group in plan.groups or [trainable(model)]]


def client_tensors(plan: Plan) -> Tensors:
    """Return all tensors of the plan but its parameters, under names that give their place."""
    head = plan.classify.weight if isinstance(plan.classify, FixedHead) else None
    weight = plan.criterion.weight if isinstance(plan.criterion, WeightedLoss) else None
    single = {"offset": plan.offset, "mask": plan.mask, "classify": head, "criterion": weight}
    tensors = {name: tensor for name, tensor in single.items() if tensor is not None}
    for prefix, piece in _pieces(plan).items():
        tensors |= nest(prefix, piece.tensors)
    return tensors


def with_tensors(plan: Plan, tensors: Tensors) -> Plan:
    """Return a plan with the same code, other `client_tensors`, and no parameters."""
    pieces = [
        replace(piece, tensors=unnest(prefix, tensors)) for prefix, piece in _pieces(plan).items()
    ]
    return Plan(
        plan.settings,
        plan.seed,
        classify=FixedHead(tensors["classify"]) if "classify" in tensors else None,
        offset=tensors.get("offset"),
        mask=tensors.get("mask"),
        criterion=WeightedLoss(tensors["criterion"]) if "criterion" in tensors else plan.criterion,
        ascent=plan.ascent,
        terms=[piece for piece in pieces if isinstance(piece, Term)],
        corrections=[piece for piece in pieces if isinstance(piece, GradientTerm)],
    )


def gradient_terms(plan: Plan) -> list[GradientTerm]:
    """Return the plan's corrections that are data, and not closures."""
    return [piece for piece in plan.corrections if isinstance(piece, GradientTerm)]


def _pieces(plan: Plan) -> dict[str, Term | GradientTerm]:
    """Return the plan's terms and corrections that are data, by the prefix of their tensors."""
    pieces = enumerate(list[object]([*plan.terms, *plan.corrections]))
    return {f"{n}/": piece for n, piece in pieces if isinstance(piece, Term | GradientTerm)}


def _has_backward_hooks(model: Classifier, parameters: Tensors) -> bool:
    on_layers = any(layer._backward_hooks or layer._backward_pre_hooks for layer in model.modules())
    return on_layers or any(
        parameter._backward_hooks or parameter._post_accumulate_grad_hooks
        for parameter in parameters.values()
    )


def _is_fixed(function: object) -> bool:
    """Return whether a function holds no client's tensors, as a closure or a partial may.

    A frozen dataclass counts as fixed, since it says what it equals, unless it holds a tensor.
    """
    if isfunction(function):
        return "<locals>" not in function.__qualname__
    if is_dataclass(function):
        holds_tensor = any(isinstance(value, Tensor) for value in vars(function).values())
        return function.__hash__ is not None and not holds_tensor
    return getattr(function, "__module__", None) == "torch"
