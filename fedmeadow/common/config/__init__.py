"""The experiment's settings, and the files that hold them."""
