"""Results as files. docs/format.md describes the format.

`results.py` has `save` and `load`. They turn a result into JSON and arrays by `records.py`, and
keep those in the zip file of `archive.py`.
"""

from jbrnn.storage.records import register
from jbrnn.storage.results import load, notes, save

__all__ = ["load", "notes", "register", "save"]
