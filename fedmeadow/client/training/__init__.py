"""How a node trains the clients of one message."""
