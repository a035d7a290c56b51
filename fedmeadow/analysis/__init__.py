"""Reports, from what a run folder holds."""
