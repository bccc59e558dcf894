"""Fits with kernel terms, whose values are integrated out. docs/method.md has the method."""
