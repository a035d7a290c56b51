"""What the cells of a table mean: their numbers, units, categories and gaps."""
