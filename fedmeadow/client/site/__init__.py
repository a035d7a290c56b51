"""What a real site decides, checks and records for itself."""
