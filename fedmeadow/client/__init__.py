"""The ClientApp, the NumPyClient, and a site's data and private state."""
