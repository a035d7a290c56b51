"""Decoding images, and judging what was decoded."""
