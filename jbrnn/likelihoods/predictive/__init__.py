"""Predictive distributions: what a model says about each row's y."""
