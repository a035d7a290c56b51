"""The checks on a table's columns. Each fault is put right or refused before round 1."""
