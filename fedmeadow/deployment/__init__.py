"""Real sites: serve, join, the SuperLink, and credentials."""
