"""The choices that wait for the data: the defaults of its task, and `method = "auto"`."""
