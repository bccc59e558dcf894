"""Least squares for any residuals."""
