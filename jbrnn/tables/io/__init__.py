"""Reads files and data frames as tables. docs/architecture.md says which module reads what."""
