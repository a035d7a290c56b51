"""The architectures, and the model file that a run releases."""
