"""The server's side of `[privacy]`: secure sums, and a budget."""
