"""The kinds of target that a model learns. Code outside this package never asks which it has."""
