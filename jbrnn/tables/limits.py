"""How large a table may be. Each limit is checked before the table is held."""

import functools
import math

from jbrnn.runtime import device

MOST_CELLS = 2_000_000_000
MOST_LINE = 2**26  # Characters
MOST_WORKBOOK_BYTES = 2**30  # Unpacked

_BYTES_A_CELL = 24  # The table, the inputs picked from it, and their copy on the device.


def require_bytes(path: str, genotypes: int) -> None:
    """Refuses genotypes that do not fit twice over, at a byte each."""
    if genotypes > 2**28 and 2 * genotypes > _memory():
        raise ValueError(
            f"{path} has {genotypes:,} genotypes or more, which need over {_memory() / 1e9:,.1f} "
            "GB of memory. Use fewer markers or samples."
        )


@functools.cache
def _memory() -> float:
    return device.host_memory() or math.inf


def require_room(path: str, cells: float, text: float = 0) -> None:
    """Refuses a table, given its number of cells and its bytes of text."""
    needed = cells * _BYTES_A_CELL + 2 * text
    room = device.host_memory() or math.inf
    if cells > MOST_CELLS:
        limit = f"the limit is {MOST_CELLS:,}"
    elif needed > room:
        limit = f"they need about {needed / 1e9:,.1f} GB of memory, of {room / 1e9:,.1f} GB"
    else:
        return
    raise ValueError(f"{path} has about {cells:,.0f} cells, and {limit}. Use fewer of them.")
