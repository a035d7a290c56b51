"""Targets that are classes: one an example, or several findings. Their scores are shared."""
