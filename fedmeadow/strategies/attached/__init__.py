"""The server's side of `attach`: methods with a client half, on a user's own ClientApp."""
