"""What tables and texts share: both are the rows of a file."""
