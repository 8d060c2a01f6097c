"""Closed-form and iterative fits in NumPy."""
