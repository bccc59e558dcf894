"""Labels and memberships of checked host rows, by one program for any number of rows."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jbrnn.core import padding
from jbrnn.xcm import entry_points
from jbrnn.xcm.result import Clusters


def labels(clusters: Clusters, x: np.ndarray) -> Any:
    """Returns `xcm.predict` of rows (n, d), computed a block at a time."""
    placed = _placed(clusters)
    return padding.in_blocks(lambda part: entry_points.predict(placed, part), x, x.shape[1])


def memberships(clusters: Clusters, x: np.ndarray, tau: float | None = None) -> Any:
    """Returns `xcm.memberships` of rows (n, d). A row that has no cluster gets NaN."""
    placed = _placed(clusters)

    def per_block(part: np.ndarray) -> jax.Array:
        return entry_points.memberships(placed, jax.device_put(part), tau)

    return padding.in_blocks(per_block, x, x.shape[1] + len(clusters.centers))


def _placed(clusters: Clusters) -> Clusters:
    """Places a result without its labels and column names, which would each recompile."""
    labels = jax.device_put(np.zeros(0, np.int32))
    return jax.device_put(dataclasses.replace(clusters, labels=labels, columns=None))
