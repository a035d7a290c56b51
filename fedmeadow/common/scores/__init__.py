"""Scores with intervals, calibration and thresholds, all made from sums over clients."""
