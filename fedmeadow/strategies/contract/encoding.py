"""An update's way through a method's `encode` at the client, and its `decode` on the server."""

from collections.abc import Sequence
from dataclasses import replace

from fedmeadow.common.arrays import Arrays, Role, check_arrays, shapes_of
from fedmeadow.common.errors import RunError
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.strategies.contract.composition import encoder_of, shared_arrays
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Local


def encoded(encoder: Part, contribution: Contribution, local: Local) -> tuple[Contribution, Arrays]:
    """Return the contribution without its trainable arrays, and what travels in their place."""
    delta = contribution.delta
    moves = {name: delta[name] for name in delta.trainable}
    try:  # an encoding might hide from the server that training has diverged
        check_arrays(moves, shapes_of(moves))
    except ValueError as error:
        raise RunError(str(error)) from None
    buffers = {name: array for name, array in delta.trained.items() if name not in moves}
    reported: dict[str, float] = {}
    arrays = encoder.encode(moves, replace(local, reported=reported))
    metrics = contribution.metrics | reported
    return replace(contribution, delta=replace(delta, trained=buffers), metrics=metrics), arrays


def decoded(parts: Sequence[Part], contribution: Contribution, arrays: Arrays) -> Contribution:
    """Return the contribution with the delta that a client's encoded `arrays` stand for.

    Raises:
        ValueError: The arrays are not finite numbers, or they give no delta of the model.
    """
    encoder = encoder_of(parts)
    if encoder is None:
        return contribution
    delta = contribution.delta
    shapes = shapes_of(delta.layout.select(shared_arrays(parts, delta.origin), Role.TRAINABLE))
    check_arrays(arrays, shapes_of(arrays))
    moves = encoder.decode(arrays, shapes)
    check_arrays(moves, shapes)
    return replace(contribution, delta=delta.changed(moves))
