"""The cache of decoded sources."""
