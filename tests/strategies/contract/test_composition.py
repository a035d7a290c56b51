"""Wrapping a Strategy, and hooks that need a slot or a flag."""

import numpy as np
import pytest
from helpers import aggregate, part

from fedmeadow.api import InputError
from fedmeadow.methods import Part, Slot
from fedmeadow.strategies import CCVR, FedFD, FedPW
from fedmeadow.strategies.composed import ComposedStrategy
from fedmeadow.strategies.registry import METHODS


def outside(base=Part, **members):
    return type("Mine", (base,), {"name": "mine", **members})


def double(_self, delta):
    return {name: 2 * move for name, move in delta.items()}


def unused(*_arguments):
    raise AssertionError


@pytest.mark.parametrize("wrapper", [CCVR, FedFD])
def test_wrapping_leaves_the_wrapped_strategy_as_it_was(wrapper):
    base = FedPW(seed=1, mask_rate=0.5)
    [own] = base.parts
    own.state["track"] = np.ones(1)
    twin = wrapper(base, seed=2).parts[0]
    assert (own.seed, own.companions) == (FedPW(seed=1).parts[0].seed, [own])
    assert (twin.seed, twin.options.mask_rate) == (FedPW(seed=2).parts[0].seed, 0.5)
    twin.state["track"] += 1
    assert (own.state["track"], twin.state["track"]) == (1, 2)


@pytest.mark.parametrize(
    ("members", "advice"),
    [
        ({"step": unused}, "add Slot.STEP to `slots`"),
        ({"step": unused, "slots": frozenset({Slot.HEAD})}, "add Slot.STEP to `slots`"),
        ({"personalise": unused}, "add Slot.PERSONAL to `slots`"),
        ({"combine": unused}, "add Slot.COMBINE to `slots` and set `needs_cohort = True`"),
        ({"combine": unused, "slots": frozenset({Slot.COMBINE})}, "set `needs_cohort = True`"),
        ({"coefficients": unused, "needs_cohort": True}, "add Slot.WEIGHTS to `slots`"),
        ({"coefficients": unused, "weight": unused}, "set `needs_cohort = True`"),
    ],
)
def test_a_hook_that_would_never_run_is_refused(members, advice):
    with pytest.raises(InputError) as refusal:
        ComposedStrategy([outside(**members)()])
    hook = next(iter(members))
    expected = f"The method 'mine' defines `{hook}`, which would never run. In Mine, {advice}."
    assert str(refusal.value) == expected


def without_slots(self, options=None):
    Part.__init__(self, options)
    self.slots = frozenset()


def first_only(*_arguments):
    return np.array([1, 0])


STEPPING = outside(step=double, slots=frozenset({Slot.STEP}))


@pytest.mark.parametrize(
    ("kind", "move"),
    [
        (STEPPING, 4),
        (outside(STEPPING, slots=frozenset()), 2),
        (outside(type("Mixin", (Part,), {"step": double}), slots=frozenset({Slot.STEP})), 4),
        (outside(step=double, __init__=without_slots), 2),
        (outside(step=double, slots=property(lambda _: frozenset())), 2),
        (outside(personalise=unused, personalises=True), 2),
        (outside(weight=lambda _, update: update.name == "b"), 3),
        (outside(weight=lambda *_: 1, coefficients=first_only, needs_cohort=True), 1),
    ],
)
def test_a_hook_that_runs_or_is_switched_off_on_purpose_is_accepted(kind, move):
    parts = ComposedStrategy([kind()]).parts
    assert aggregate(parts, {"a": ([1.0], {}), "b": ([3.0], {})})[0] == [move]


@pytest.mark.parametrize("name", METHODS)
def test_our_methods_are_accepted_with_any_switch_flipped(name):
    switches = {k: on for k, on in part(name).options.model_dump().items() if isinstance(on, bool)}
    for options in [{}, *({key: not on} for key, on in switches.items())]:
        assert ComposedStrategy([part(name, **options)]).parts[0].name == name
