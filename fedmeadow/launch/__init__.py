"""The local engines, inline and Ray."""
