"""From a source on disk to each client's examples."""
