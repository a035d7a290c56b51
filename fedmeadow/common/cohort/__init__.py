"""The description of a cohort before any training: what a site says, and how that adds up."""
