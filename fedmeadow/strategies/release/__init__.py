"""What follows the last round: finishing, scoring and delivering the models."""
