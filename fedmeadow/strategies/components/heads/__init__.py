"""The maths that the methods for heads share."""
