"""Our Flower Grids, which present clients by name."""
