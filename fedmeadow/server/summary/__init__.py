"""What a finished run leaves behind: its models and its summary."""
