"""The methods' client halves in a user's own ClientApp, with its own model and loader."""
