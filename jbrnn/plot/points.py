"""Clusters in the plane."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jbrnn import xcm
from jbrnn.core import checks
from jbrnn.core.checks import Data
from jbrnn.plot import canvas

_MOST_VALUES = 2**21  # Of x, from which the principal components are taken.


class _Plane(NamedTuple):
    """The rows, (n, 2), and the centres, (k, 2), as they are drawn, with the two axes' labels."""

    rows: np.ndarray
    centers: np.ndarray
    labels: tuple[str, str]


def clusters(
    result: xcm.Clusters,
    x: Data,
    *,
    along: tuple[int | str, int | str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the rows in their clusters' colours, and the centres.

    Args:
        result, x: What `xcm.fit` gave, and rows for it, (n, d). Of the fit's own rows, those that
            have no cluster are left out, such as one of weight 0 that holds NaN.
        along: Two columns to show. By default, more than two are shown on their first two
            principal components, and one against the cluster's number.
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.
    """
    if not isinstance(result, xcm.Clusters):
        raise ValueError(f"result must come from xcm.fit, not be a {type(result).__name__}.")
    with checks.holding(result.dtype):
        centers = np.array(result.centers, float)
        x = _assignable_rows(result, x)
        labels = np.array(xcm.predict(result, x))
    if result.metric == "cosine":
        x = x / np.linalg.norm(x, axis=1, keepdims=True)
    k, d = centers.shape
    if along is not None or d == 2:
        plane = _two_columns(x, centers, result.columns, along or (0, 1))
    elif d == 1:
        plane = _Plane(
            rows=np.column_stack([x, labels]),
            centers=np.column_stack([centers, np.arange(k)]),
            labels=(canvas.name(result.columns, 0), "cluster"),
        )
    else:
        plane = _principal_plane(x, centers)

    ax = canvas.axes(ax)
    colours = colours_apart(plane.centers)
    style = canvas.by_number(colours.max() + 1)
    canvas.dots(ax, plane.rows[:, 0], plane.rows[:, 1], colours[labels], **style)
    size = min(60, 20 + 600 / k)
    ax.scatter(*plane.centers.T, marker="X", s=size, c="black", edgecolors="white", linewidths=0.6)
    xlabel, ylabel = plane.labels
    ax.set(xlabel=xlabel, ylabel=ylabel, title=f"k = {k}, sum of squares {result.inertia:.6g}")
    return ax


def colours_apart(centers: np.ndarray, count: int = 10) -> np.ndarray:
    """Gives each centre in turn the one of `count` colours whose nearest use is farthest away."""
    colours = np.zeros(len(centers), int)
    nearest_use = np.full((count, len(centers)), np.inf)
    for i, center in enumerate(centers):
        colour = nearest_use[:, i].argmax()
        colours[i] = colour
        distances = np.hypot(*(centers - center).T)
        nearest_use[colour] = np.minimum(nearest_use[colour], distances)
    return colours


def _assignable_rows(result: xcm.Clusters, x: Data) -> np.ndarray:
    """Returns the checked rows, less those of the fit's own that can have no cluster."""
    k, d = result.centers.shape
    has_label = np.isin(result.labels, np.arange(k))
    rows = canvas.rows(x, d, result.columns, has_label)
    if len(rows) != len(has_label) or has_label.all():
        return rows
    is_assignable = np.isfinite(rows).all(axis=1)
    if result.metric == "cosine":
        is_assignable &= rows.any(axis=1)
    return rows[has_label | is_assignable]


def _two_columns(x: np.ndarray, centers: np.ndarray, names: checks.Names, along: tuple) -> _Plane:
    i, j = canvas.two_columns(names, x.shape[1], along)
    return _Plane(x[:, [i, j]], centers[:, [i, j]], (canvas.name(names, i), canvas.name(names, j)))


def _principal_plane(x: np.ndarray, centers: np.ndarray) -> _Plane:
    """Projects onto the first two principal components of some of the rows and the centres."""
    origin = x.mean(axis=0)
    sample = x[:: math.ceil(x.size / _MOST_VALUES)]
    components = np.linalg.svd(np.vstack([sample, centers]) - origin, full_matrices=False).Vh[:2].T
    return _Plane(
        rows=x @ components - origin @ components,
        centers=(centers - origin) @ components,
        labels=("first principal component", "second principal component"),
    )
