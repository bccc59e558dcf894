"""How many rows the kernels can tell apart. That number is a shape, so the host counts them."""

from typing import NamedTuple

import numpy as np

from jbrnn.brnn.data import HostRows
from jbrnn.core import padding
from jbrnn.core.checks import Values

_FEWEST = 256  # Fewer rows are not worth a compilation for their own count.
_PROBED_COLUMNS = 128


class Counts(NamedTuple):
    """At least the number of distinct rows, and that of their observed cells, or None for all."""

    rows: int | None = None
    cells: int | None = None


def count(host: HostRows, columns: tuple[int, ...], observed: Values | None) -> Counts:
    """Counts the rows that differ in these columns. Where that saves little, all count."""
    if len(host.x) <= _FEWEST:
        return Counts()
    counted = np.flatnonzero(host.is_counted)
    # A few columns nearly always show that all rows of a wide table differ.
    probed = columns[:: -(-len(columns) // _PROBED_COLUMNS)]
    labels = _labels(host.x[np.ix_(counted, np.array(probed))])
    if len(probed) < len(columns) and labels.max() < 0.9 * len(counted):
        labels = _labels(host.x[np.ix_(counted, np.array(columns))])
    distinct = None
    if labels.max() < 0.8 * len(counted):
        distinct = padding.rounded_up(labels.max() + 1)
    else:
        labels = np.arange(len(counted))
    if not isinstance(observed, np.ndarray):
        return Counts(distinct)
    is_observed = np.zeros((len(counted), observed.shape[1]), bool)
    np.logical_or.at(is_observed, labels, observed[counted])
    return Counts(distinct, padding.rounded_up(is_observed.sum()))


def _labels(x: np.ndarray) -> np.ndarray:
    """Returns a number for each row, which equal rows share."""
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(row.tobytes(), len(seen)) for row in x])
