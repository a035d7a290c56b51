"""A round takes a state, and returns a state and a result."""

from copy import deepcopy

import pytest
from helpers import QUICK, assert_same, part

from fedmeadow.client.app import app as client_app
from fedmeadow.common.notices import Notices
from fedmeadow.common.protocol import wire
from fedmeadow.server import connect
from fedmeadow.server.grids.inline import InlineGrid
from fedmeadow.strategies.rounds.context import RoundContext, compose
from fedmeadow.strategies.rounds.engine import Engine


def test_a_round_leaves_its_state_as_it_was_and_gives_the_same_from_it_again(tmp_path):
    grid = connect(InlineGrid(client_app), None, QUICK, state_folder=tmp_path)
    parts = compose([part(name) for name in ("fedpw", "fedadam", "scaffold")], seed=0)
    engine = Engine(RoundContext(parts, grid), Notices(listener=pytest.fail))
    first, _ = engine.round(engine.begin(wire.from_record(grid.initial_arrays())))
    kept = deepcopy(first)

    (one, result), (other, again) = (engine.round(first, evaluate=True) for _ in range(2))
    for state, twin in ((first, kept), (one, other)):
        assert (state.round, state.accepted) == (twin.round, twin.accepted)
        assert_same(state.model, twin.model)
        assert_same(state.methods, twin.methods)
    assert (one.round, set(one.accepted.values())) == (2, {2})
    assert (one.model["head.weight"] != first.model["head.weight"]).any()
    assert result.training.logs == again.training.logs != {}
    assert result.evaluation.test.basic == again.evaluation.test.basic > 0
