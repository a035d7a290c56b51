"""Starts runs: simulations, comparisons and probes, and the transports to real sites."""
