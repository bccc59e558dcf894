"""Least squares, beside SciPy and optimistix."""
