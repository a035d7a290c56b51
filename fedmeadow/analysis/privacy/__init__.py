"""What the reports say of `[privacy]`."""
