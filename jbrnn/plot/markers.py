"""Markers' effects along the genome."""

import re

import numpy as np
from matplotlib.axes import Axes

from jbrnn.core import checks
from jbrnn.core.checks import Data
from jbrnn.plot import canvas

_MOST_LABELS = 40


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


def _natural(name: str) -> list[tuple[int, int | str]]:
    """2 before 10, and both before X."""
    return [(0, int(a)) if a.isdecimal() else (1, a) for a in re.findall(r"\d+|\D+", name)]
