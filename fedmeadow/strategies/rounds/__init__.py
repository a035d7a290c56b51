"""The round engine, its exchanges with the clients, and the ending."""
