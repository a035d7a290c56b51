"""Sources of any kind, pooled, split and dealt to clients."""
