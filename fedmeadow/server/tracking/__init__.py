"""A run's rounds, as they are logged and shown while it goes."""
