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
    """Each marker's effect at its place, with the chromosomes side by side.

    Args:
        effects: One for each marker, (p,), such as the `mean` of `jbrnn.effects`.
        chromosomes, positions: Their places, (p,). Without positions they are evenly spaced.
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.
    """
    values = np.asarray(checks.array("effects", effects, np.size(effects)))
    names = np.full(len(values), "") if chromosomes is None else np.asarray(chromosomes, str)
    given = np.zeros(len(values)) if positions is None else np.asarray(positions, object)
    if names.shape != values.shape or given.shape != values.shape:
        raise ValueError(f"chromosomes and positions must have the effects' shape {values.shape}.")
    places = np.where(given == "", 0, given).astype(float)
    places = places if np.ptp(places) > 0 else np.arange(len(values), dtype=float)
    ax, order = canvas.axes(ax, figsize=(11, 3.2)), sorted(set(names.tolist()), key=_natural)
    along, colours, middles, end = np.zeros(len(values)), np.zeros(len(values)), [], 0.0
    for i, name in enumerate(order):
        own = names == name
        along[own], colours[own] = end + places[own] - places[own].min(), i % 2
        middles.append((end + along[own].max()) / 2)
        end = along[own].max() + np.ptp(places) / 20
    canvas.dots(ax, along, values, colours, cmap=canvas.distinct(2), vmin=0, vmax=1)
    ax.axhline(0, color="gray", lw=0.6)
    ax.set(xlabel="marker" if chromosomes is None else "chromosome", ylabel="effect")
    if chromosomes is not None:
        step = -(-len(order) // _MOST_LABELS)
        ax.set_xticks(middles[::step], list(map(canvas.text, order[::step])))
    return ax


def manhattan(
    z: Data,
    *,
    chromosomes: Data | None = None,
    positions: Data | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each marker's -log10 p at its place, under a line at Bonferroni's 5% for all markers.

    Args:
        z: The tests' statistics, (p,), such as those of `jbrnn.genetics.associations`. A marker
            whose z is NaN is drawn at 0.
        chromosomes, positions, ax: As in `genome`.

    Returns:
        The axes.
    """
    statistics = abs(np.asarray(z, float))
    heights = list(map(_minus_log10_p, np.nan_to_num(statistics).ravel()))
    ax = genome(
        np.reshape(heights, statistics.shape), chromosomes=chromosomes, positions=positions, ax=ax
    )
    tests = max(1, np.sum(~np.isnan(statistics)))
    ax.axhline(-math.log10(_LEVEL / tests), color="gray", linestyle=":")
    ax.set_ylabel("-log10 p")
    return ax


def _minus_log10_p(z: float) -> float:
    if z < _FAR:
        return -math.log10(math.erfc(z / math.sqrt(2)))
    return (z**2 / 2 + math.log(z * math.sqrt(math.pi / 2))) / math.log(10)


def _natural(name: str) -> list[tuple[int, int | str]]:
    """2 before 10, and both before X."""
    return [(0, int(a)) if a.isdecimal() else (1, a) for a in re.findall(r"\d+|\D+", name)]
