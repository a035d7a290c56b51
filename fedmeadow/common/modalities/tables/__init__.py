"""Tables, stored as float32 of shape (N, columns).

A cell is a number, a category's place in its column's list, or NaN if it is missing.
"""
