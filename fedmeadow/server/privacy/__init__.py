"""What a run must tell its user of `[privacy]`."""
