"""New rows whose percentages are written otherwise than the training rows' were.

A spreadsheet shows 12% and stores 0.12. So a bare number beside a column of percentages may be a
percentage or a fraction, and taking the wrong one is off by a factor of 100.
"""

import numpy as np

from jbrnn.tables import units
from jbrnn.tables.messages import note
from jbrnn.tables.table import Table

_ENOUGH = 10  # This many different values show their size by their median.
_LEEWAY = 5.0  # The factor by which sizes may differ from the training rows'.


def as_trained(
    table: Table, name: str, values: np.ndarray, unit: str, usual: np.ndarray | None
) -> np.ndarray:
    """Returns a column's numbers on the training rows' scale, or refuses them if that is in doubt.

    Args:
        table, name: The new column.
        values: Its numbers as they are written.
        unit: The training rows', or "" if they named none.
        usual: Some equally likely training values, if any are known.
    """
    if unit == "%" and not table.has_words(name):
        factor = 100.0
        doubt = "could be a fraction or a percentage. Write it with %, as the training rows do."
    elif not unit and units.of(table, name) == "%":
        factor = 0.01
        doubt = "is a percentage, and the training rows had no %. Write it as they do."
    else:
        return values
    is_telling = np.isfinite(values) & (values != 0)
    if not is_telling.any():
        return values
    if factor == 100 and table.shows_percent(name):
        return factor * values
    sizes = abs(values[is_telling])
    as_written = usual is not None and _are_like(sizes, abs(usual))
    converted = usual is not None and _are_like(factor * sizes, abs(usual))
    if as_written == converted:
        table.refuse(int(is_telling.argmax()), name, doubt)
    factor = factor if converted else 1.0
    example = int(is_telling.argmax())
    note(
        f"{table.path}: by the training rows' range, {table.text(name)[example]} in {name!r} is "
        f"taken for {factor * values[example]:g}{unit}, and the rest likewise."
    )
    return factor * values


def _are_like(sizes: np.ndarray, usual: np.ndarray) -> bool:
    """Returns whether the training rows could well have had values of these sizes."""
    typical = np.median(sizes)
    if len(np.unique(sizes)) >= _ENOUGH and usual.any():
        ratio = typical / np.median(usual[usual > 0])
        return bool(1 / _LEEWAY <= ratio <= _LEEWAY)
    return bool(usual.min() / _LEEWAY <= typical <= usual.max() * _LEEWAY)
