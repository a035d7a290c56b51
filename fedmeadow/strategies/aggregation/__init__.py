"""From a round's contributions to the next model."""
