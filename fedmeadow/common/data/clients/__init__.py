"""Sources pooled, split and dealt to clients."""
