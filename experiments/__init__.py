"""Measurements of speed and accuracy. Run each from the checkout: python -m experiments.speed."""
