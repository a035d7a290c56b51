"""Scores as statistics that add up across clients."""
