"""Several numbers of clusters side by side, to choose from."""

from typing import Any

import numpy as np

from jbrnn import xcm
from jbrnn.cli import report

_SCORED_PAIRS = 2**25
_SCORED_ROWS = 20_000


def silhouette(clusters: xcm.Clusters, x: np.ndarray, weights: np.ndarray | None) -> float:
    """The simplified silhouette: the mean of 1 - a / b over some rows, or NaN for one cluster.

    a and b are a row's distances from its own centre and from the next nearest.
    """
    from scipy.spatial import distance

    k = len(clusters.centers)
    if k == 1:
        return float("nan")
    counted = np.arange(len(x)) if weights is None else np.flatnonzero(weights)
    count = min(len(counted), _SCORED_ROWS, _SCORED_PAIRS // k)
    rows = np.sort(np.random.default_rng(0).choice(counted, count, replace=False))
    metric: Any = "cosine" if clusters.metric == "cosine" else "sqeuclidean"
    squares = distance.cdist(np.asarray(x[rows], float), np.array(clusters.centers), metric)
    nearest, second = np.sqrt(np.partition(squares, 1, axis=1)[:, :2].T.clip(0))
    ratios = np.divide(nearest, second, out=np.ones(count), where=second > 0)
    # A row alone in its cluster counts as 0, or k = n would always score best.
    alone = np.bincount(clusters.labels[counted], minlength=k)[squares.argmin(axis=1)] == 1
    scores = np.where(alone, 0, 1 - ratios)
    return float(np.average(scores, weights=None if weights is None else weights[rows]))


def row(clusters: xcm.Clusters, x: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
    return {
        "k": len(clusters.centers),
        "inertia": float(clusters.inertia),
        "silhouette": silhouette(clusters, x, weights),
        "smallest": float(clusters.sizes.min()),
        "largest": float(clusters.sizes.max()),
        "status": report.statuses(clusters.status),
    }


def best(rows: list[dict[str, Any]]) -> int:
    """The k with the highest silhouette, and of equals the least."""
    return rows[int(np.nan_to_num([each["silhouette"] for each in rows], nan=-1).argmax())]["k"]


def table(rows: list[dict[str, Any]]) -> str:
    chosen = best(rows)
    cells = [["k", "sum of squares", "silhouette", "smallest", "largest", ""]]
    for each in rows:
        score = each["silhouette"]
        status = each["status"].replace("_", " ")
        remarks = []
        if each["k"] == chosen:
            remarks.append("best silhouette")
        if status != "converged":
            remarks.append(status)
        numbers = f"{each['inertia']:.7g}", "" if np.isnan(score) else f"{score:.3f}"
        sizes = (f"{each[name]:,.8g}" for name in ("smallest", "largest"))
        cells.append([f"{each['k']:,}", *numbers, *sizes, ", ".join(remarks)])
    return "\n".join(map(str.rstrip, report.aligned(cells).splitlines()))
