"""Images, stored as uint8 of shape (N, H, W, C)."""
