"""The description of a cohort as a page, a CSV file and a draft of `data.columns`."""
