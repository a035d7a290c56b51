"""The models for tables, and their export. Only these need PyTorch."""
