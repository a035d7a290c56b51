"""A client's side of secure sums and of differential privacy."""
