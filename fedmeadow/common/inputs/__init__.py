"""The kinds of data that a model takes."""
