"""What keeps a client's numbers from the server."""
