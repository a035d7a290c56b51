"""One reader for each form in which examples are stored."""
