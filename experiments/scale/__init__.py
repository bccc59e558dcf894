"""Fits on streams and on several devices."""
