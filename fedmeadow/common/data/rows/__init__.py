"""Tables and texts: from files of rows to the inputs of a model."""
