"""What `cluster` and `predict` check and write about each row's cluster."""

import pathlib
from collections.abc import Callable, Mapping

import numpy as np

from jbrnn import xcm
from jbrnn.cli import writing
from jbrnn.xcm import blocks, metrics

_MOST_MEMBERSHIPS = 10**8


def require_directions(
    x: np.ndarray, counted: np.ndarray | bool, metric: str, place: Callable[[int], str]
) -> None:
    """Refuses a row of zeros under cosines, by its place in the file."""
    if metric != "cosine":
        return
    zeros = metrics.zero_rows(x, counted)
    if len(zeros):
        raise ValueError(
            f"{place(int(zeros[0]))} is all zeros, so it has no direction and no cosine. Delete it."
        )


def labels(clusters: np.ndarray, k: int) -> dict[str, np.ndarray]:
    """Returns the column of clusters. A row that belongs to none gets an empty cell."""
    clusters = np.asarray(clusters)
    if (clusters < k).all():
        return {"cluster": clusters}
    return {"cluster": np.where(clusters < k, clusters.astype(object), "")}


def require_room(rows: int, k: int) -> None:
    if rows * k > _MOST_MEMBERSHIPS:
        raise ValueError(
            f"--memberships writes at most {_MOST_MEMBERSHIPS:,} numbers, and these would be "
            f"{rows * k:,}. Save a --model, and predict fewer rows at a time."
        )


def write_memberships(
    path: pathlib.Path, clusters: xcm.Clusters, x: np.ndarray, names: Mapping[str, np.ndarray]
) -> None:
    shares = blocks.memberships(clusters, x)
    writing.table(path, names, {f"cluster_{i}": column for i, column in enumerate(shares.T)})
