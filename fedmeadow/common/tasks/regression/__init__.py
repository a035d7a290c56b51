"""A target that is one number an example, such as a depth, an age or a dose."""
