"""The description of a cohort, as the server takes it."""
