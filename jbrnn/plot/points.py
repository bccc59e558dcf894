"""Clusters in the plane."""

import numpy as np
from matplotlib.axes import Axes

from jbrnn import xcm
from jbrnn.core import checks
from jbrnn.core.checks import Data
from jbrnn.plot import canvas


def clusters(
    result: xcm.Clusters,
    x: Data,
    *,
    along: tuple[int | str, int | str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The rows in their clusters' colours, and the centres.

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
        labelled = np.isin(result.labels, np.arange(len(centers)))
        x = canvas.rows(x, centers.shape[-1], result.columns, labelled)
        if len(x) == len(labelled) and not labelled.all():
            usable = np.isfinite(x).all(axis=1) & (x.any(axis=1) | (result.metric != "cosine"))
            x = x[labelled | usable]
        labels = np.array(xcm.predict(result, x))
    if result.metric == "cosine":
        x = x / np.linalg.norm(x, axis=1, keepdims=True)
    (k, d), ax = centers.shape, canvas.axes(ax)
    if d == 1 and along is None:
        x, centers = np.column_stack([x, labels]), np.column_stack([centers, np.arange(k)])
        names = [canvas.name(result.columns, 0), "cluster"]
    elif d == 2 or along is not None:
        chosen = list(canvas.two_columns(result.columns, d, along or (0, 1)))
        x, centers = x[:, chosen], centers[:, chosen]
        names = [canvas.name(result.columns, j) for j in chosen]
    else:
        origin, some = x.mean(axis=0), x[:: -(-x.size // 2**21)]
        plane = np.linalg.svd(np.vstack([some, centers]) - origin, full_matrices=False)[2][:2].T
        x, centers = x @ plane - origin @ plane, (centers - origin) @ plane
        names = ["first principal component", "second principal component"]
    colours = colours_apart(centers)
    palette = canvas.distinct(colours.max() + 1)
    canvas.dots(
        ax, x[:, 0], x[:, 1], colours[labels], cmap=palette, vmin=-0.5, vmax=palette.N - 0.5
    )
    ax.scatter(*centers.T, marker="X", s=min(60, 20 + 600 / k), c="k", edgecolors="w", lw=0.6)
    ax.set(xlabel=names[0], ylabel=names[1], title=f"k = {k}, sum of squares {result.inertia:.6g}")
    return ax


def colours_apart(centers: np.ndarray, count: int = 10) -> np.ndarray:
    """For each centre in turn, the colour whose nearest use so far is farthest away."""
    colours, nearest = np.zeros(len(centers), int), np.full((count, len(centers)), np.inf)
    for i, center in enumerate(centers):
        colours[i] = own = nearest[:, i].argmax()
        nearest[own] = np.minimum(nearest[own], np.hypot(*(centers - center).T))
    return colours
