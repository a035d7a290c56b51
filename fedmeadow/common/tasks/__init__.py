"""The kinds of target that a model learns, and their scores."""
