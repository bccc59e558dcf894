"""Policies above the engine: the user's word as it is, the automatic model, and ridge's check."""
