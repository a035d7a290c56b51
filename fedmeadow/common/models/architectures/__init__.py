"""The networks that a model is built from."""
