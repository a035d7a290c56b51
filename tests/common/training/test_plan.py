"""What our methods add to a plan is data: pure functions, and one client's named tensors."""

from functools import partial

import pytest
import torch
from helpers import (
    assert_close,
    federation_info,
    part,
    plain_plan,
    random_examples,
    tiny_model,
)
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F

from fedmeadow.common.models.classifier import to_arrays
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import Batch, FixedHead, GradientTerm, Term
from fedmeadow.strategies.contract.views import Local

CASES = {
    "fedprox": {"mu": 2.0},
    "moon": {},
    "scaffold": {},
    "fedrod": {},
    "fedloge": {"steps": 5},
    "fedlc": {},
    "heterofl": {"masked_loss": True, "clip": 0.0},
}


class Planned(Exception):  # noqa: N818
    pass


def planned(name, client):
    """A client with its own weights, examples and state, and its plan, before any step."""
    method, model = part(name, **CASES[name]), tiny_model()
    method.meet(federation_info({"method": name}, model.spec))
    if name == "fedloge":
        method.begin(model.arrays())
    draw = torch.Generator().manual_seed(client)

    def noise(module):
        return to_arrays({k: torch.randn(p.shape, generator=draw) for k, p in module.items()})

    view = {"received": method.payload()}
    if name in ("scaffold", "moon"):
        own = model.backbone if name == "moon" else model
        view = {"received": noise(model.state_dict()), "private": noise(own.state_dict())}
    local = Local(model, random_examples(6, seed=client), plain_plan(), 3, **view)
    local.plan.seed = client

    def stop():
        raise Planned

    with pytest.raises(Planned):
        method.train(local, stop)
    for parameter in model.parameters():  # away from the anchors
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=draw)
    return local


def data_of(local):
    plan = local.plan
    assert all(isinstance(one, Term | GradientTerm) for one in plan.terms + plan.corrections)
    assert plan.classify is None or isinstance(plan.classify, FixedHead)
    optional = {"offset": plan.offset, "mask": plan.mask}
    optional["frame"] = plan.classify and plan.classify.weight
    return {
        "parameters": dict(local.model.named_parameters()) | plan.parameters,
        "inputs": local.examples.inputs,
        "labels": local.examples.labels,
        "terms": [dict(one.tensors) for one in plan.terms],
        "corrections": [dict(one.tensors) for one in plan.corrections],
    } | {name: tensor for name, tensor in optional.items() if tensor is not None}


def pure_step(model, plan, data):
    """An executor that takes the functions from one client's plan, and all tensors from `data`."""

    def loss(parameters):
        backbone = {k[9:]: p for k, p in parameters.items() if k.startswith("backbone.")}
        features = functional_call(model.backbone, backbone, model.preprocessing(data["inputs"]))
        head = [parameters[f"head.{name}"] for name in ("weight", "bias")]
        logits = F.linear(features, *([data["frame"]] if "frame" in data else head))
        batch = Batch(data["inputs"], data["labels"], features, logits, {}, data.get("offset"))
        scores = (logits + data.get("offset", 0)) * data.get("mask", 1)
        terms = zip(plan.terms, data["terms"], strict=True)
        extra = sum(term.function(parameters, batch, own) for term, own in terms)
        return plan.criterion(scores, data["labels"]) + extra

    gradients = grad(loss)(parameters := data["parameters"])
    for term, tensors in zip(plan.corrections, data["corrections"], strict=True):
        for name, tensor in tensors.items():
            addition = term.weight * term.function(parameters[name], tensor)
            gradients[name] = gradients[name] + addition
    return {name: p - plan.settings.lr * gradients[name] for name, p in parameters.items()}


@pytest.mark.parametrize("name", CASES)
def test_clients_stacked_into_one_batch_step_as_each_does_alone(name):
    clients = [planned(name, client) for client in (1, 2)]
    stacked = torch.utils._pytree.tree_map(
        lambda *tensors: torch.stack(tensors).detach(), *map(data_of, clients)
    )
    together = vmap(partial(pure_step, clients[0].model, clients[0].plan))(stacked)
    for place, local in enumerate(clients):
        train(local.model, local.examples, local.plan)
        own = {name: tensor[place] for name, tensor in together.items()}
        assert_close(to_arrays(own), to_arrays(data_of(local)["parameters"]), atol=1e-5)
