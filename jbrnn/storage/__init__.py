"""Results as files. docs/format.md describes the format."""

from jbrnn.storage.records import register
from jbrnn.storage.results import load, notes, save

__all__ = ["load", "notes", "register", "save"]
