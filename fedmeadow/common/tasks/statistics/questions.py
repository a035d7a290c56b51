"""The questions that scoring puts to the clients, and a client's answer to each."""

from collections.abc import Callable, Mapping

import numpy as np

from fedmeadow.common.arrays import Arrays, Shapes, unnest
from fedmeadow.common.tasks.statistics.counts import Outputs, count, count_shapes
from fedmeadow.common.tasks.statistics.decision import LIKELIEST, Decision
from fedmeadow.common.tasks.statistics.estimates import Estimates
from fedmeadow.common.tasks.statistics.likelihood import likelihood, likelihood_shapes

COUNT = "count"
SPREAD = "spread"
LIKELIHOOD = "likelihood"

# Takes a question and, by split, what it gives the clients. Returns the sums of their answers.
Ask = Callable[[str, Mapping[str, Arrays]], dict[str, Arrays]]


def answer(question: str, given: Arrays, outputs: Outputs) -> Arrays:
    if question == COUNT:
        return count(outputs, given["edges"])
    if question == SPREAD:
        return _estimates(given, outputs.decision).spread(outputs)
    if question == LIKELIHOOD:
        return likelihood(outputs, given["parameters"], given["classes"], float(given["smoothing"]))
    raise ValueError(f"unknown question '{question}'")


def answer_shapes(question: str, given: Arrays) -> Shapes:
    if question == COUNT:
        return count_shapes(given["edges"])
    if question == SPREAD:
        return _estimates(given, LIKELIEST).spread_shapes()
    return likelihood_shapes(len(given["parameters"]))


def ask_here(outputs: Mapping[str, Outputs]) -> Ask:
    """For whoever holds all the examples."""

    def ask(question: str, given: Mapping[str, Arrays]) -> dict[str, Arrays]:
        answers = {split: answer(question, own, outputs[split]) for split, own in given.items()}
        return {split: _as_floats(own) for split, own in answers.items()}

    return ask


def _estimates(given: Arrays, decision: Decision) -> Estimates:
    return Estimates(given["edges"], unnest("counts/", given), decision)


def _as_floats(arrays: Arrays) -> Arrays:
    return {name: array.astype(np.float64) for name, array in arrays.items()}
