"""The targets and groups of a source, as it states them."""
