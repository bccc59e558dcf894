"""Markers' effects and their tests along the genome."""

import math
import re

import numpy as np
from matplotlib.axes import Axes

from jbrnn.core import checks
from jbrnn.core.checks import Data
from jbrnn.plot import canvas

_MOST_LABELS = 40
_LEVEL = 0.05  # Of all tests together.
_FAR = 35.0  # A z beyond which p has no float.


def genome(
    effects: Data,
    *,
    chromosomes: Data | None = None,
    positions: Data | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws each marker's effect at its place, with the chromosomes side by side.

    Args:
        effects: One for each marker, (p,), such as the `mean` of `jbrnn.effects`.
        chromosomes, positions: Their places, (p,). Without positions they are evenly spaced.
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.
    """
    values = np.asarray(checks.array("effects", effects, np.size(effects)))
    names, places = _locations(chromosomes, positions, len(values))
    order = sorted(set(names.tolist()), key=_natural_order)
    along = np.zeros(len(values))
    colours = np.zeros(len(values))
    middles = []
    start = 0.0
    for i, name in enumerate(order):
        is_on_it = names == name
        along[is_on_it] = start + places[is_on_it] - places[is_on_it].min()
        colours[is_on_it] = i % 2
        end = along[is_on_it].max()
        middles.append((start + end) / 2)
        start = end + np.ptp(places) / 20

    ax = canvas.axes(ax, figsize=(11, 3.2))
    canvas.dots(ax, along, values, colours, **canvas.by_number(2))
    ax.axhline(0, color="gray", linewidth=0.6)
    ax.set(xlabel="marker", ylabel="effect")
    if chromosomes is not None:
        ticks = canvas.ticks(len(order), _MOST_LABELS)
        ax.set_xticks([middles[i] for i in ticks], [canvas.text(order[i]) for i in ticks])
        ax.set_xlabel("chromosome")
    return ax


def _locations(
    chromosomes: Data | None, positions: Data | None, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each marker's chromosome and position. If all positions are alike, they count up."""
    if chromosomes is None:
        chromosomes = np.full(count, "")
    if positions is None:
        positions = np.zeros(count)
    names = np.asarray(chromosomes, str)
    cells = np.asarray(positions, object)
    if names.shape != (count,) or cells.shape != (count,):
        raise ValueError(f"chromosomes and positions must have the effects' shape {(count,)}.")
    places = np.where(cells == "", 0, cells).astype(float)
    if np.ptp(places) > 0:
        return names, places
    return names, np.arange(count, dtype=float)


def manhattan(
    z: Data,
    *,
    chromosomes: Data | None = None,
    positions: Data | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws each marker's -log10 p at its place, under a line at Bonferroni's 5% for all markers.

    Args:
        z: The tests' statistics, (p,), such as those of `jbrnn.genetics.associations`. A marker
            whose z is NaN is drawn at 0.
        chromosomes, positions, ax: As in `genome`.

    Returns:
        The axes.
    """
    statistics = abs(np.asarray(z, float))
    heights = np.vectorize(_minus_log10_p, otypes=[float])(np.nan_to_num(statistics))
    ax = genome(heights, chromosomes=chromosomes, positions=positions, ax=ax)
    tests = max(1, np.sum(~np.isnan(statistics)))
    ax.axhline(-math.log10(_LEVEL / tests), color="gray", linestyle=":")
    ax.set_ylabel("-log10 p")
    return ax


def _minus_log10_p(z: float) -> float:
    """Computes -log10 of the two-sided p-value, and far out by its asymptotic expansion."""
    if z < _FAR:
        return -math.log10(math.erfc(z / math.sqrt(2)))
    return (z**2 / 2 + math.log(z * math.sqrt(math.pi / 2))) / math.log(10)


def _natural_order(name: str) -> list[tuple[int, int | str]]:
    """Returns a key that sorts 2 before 10, and both before X."""
    key: list[tuple[int, int | str]] = []
    for part in re.findall(r"\d+|\D+", name):
        if part.isdecimal():
            key.append((0, int(part)))
        else:
            key.append((1, part))
    return key
