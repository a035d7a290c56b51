"""What the server and the clients say to each other, and its form in Flower's records."""
