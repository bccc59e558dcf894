"""Users' files as tables. Every kind of file gives the same `Table`."""

from jbrnn.cli.tables.reading import read
from jbrnn.cli.tables.table import Dialect, Table

__all__ = ["Dialect", "Table", "read"]
