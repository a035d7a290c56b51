"""Which real sites take part in a run, and what they agree on."""
