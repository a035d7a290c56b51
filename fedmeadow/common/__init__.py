"""What both the server and the clients need."""
