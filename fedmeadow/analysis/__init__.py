"""Reports and diagnoses, from what a run folder holds; and the two-layer study."""
