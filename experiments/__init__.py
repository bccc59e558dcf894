"""Measurements of speed and accuracy. In a checkout, `python -m experiments` lists them."""
