"""Getting a total from the clients, whoever they are and however it travels."""
