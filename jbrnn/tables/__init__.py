"""Users' files and data frames as tables, and tables as the numbers that a model takes."""

from jbrnn.core import extras

for _module in ("pandas", "pyarrow"):
    extras.require(_module, "tables", "jbrnn.tables")

from jbrnn.tables.reading import read  # noqa: E402

__all__ = ["read"]
