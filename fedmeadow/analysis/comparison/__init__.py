"""The tables, the curves and the report of a comparison."""
