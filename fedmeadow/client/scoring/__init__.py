"""A client's part in the scores and in the release."""
