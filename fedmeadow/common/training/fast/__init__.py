"""Faster ways to make a step: CUDA graphs, many clients at once, and Winograd's convolutions."""
