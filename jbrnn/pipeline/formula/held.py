"""Checks the covariances that a user holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from jbrnn.pipeline.formula import levels
from jbrnn.pipeline.formula.random_part import RESIDUAL, Key, RandomTerm
from jbrnn.pipeline.formula.response import Response
from jbrnn.tables.messages import listed, setting


def covariances(
    given: Any, terms: Sequence[RandomTerm], response: Response, sites: pd.Index
) -> dict[Key, np.ndarray]:
    """Returns each held term's matrix, and any of the residual as (sites, q, q)."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ValueError('variances must be a dict, as in {"animal": 20, "residual": 40}.')
    q = len(response.traits)
    by_key = {term.key: term for term in terms}
    held: dict[Key, np.ndarray] = {}
    for key, value in given.items():
        if key == RESIDUAL and response.is_normal:
            held[key] = _of_sites(value, sites, q)
        elif key in by_key:
            held[key] = _matrix(key, value, [q * size for size in by_key[key].blocks])
        else:
            known = [*by_key, *[RESIDUAL] * response.is_normal]
            raise ValueError(
                f"{setting('variances')} has {key!r}, but the model's are those of {listed(known)}."
            )
    return held


def _of_sites(value: Any, sites: pd.Index, q: int) -> np.ndarray:
    if isinstance(value, Mapping | pd.Series):
        by_site = dict(value)
        places = levels.codes_among(sites, pd.Series(list(by_site), dtype=object))
        values = dict(zip(places.tolist(), by_site.values(), strict=True))
        lacking = [site for i, site in enumerate(sites) if i not in values]
        if lacking:
            raise ValueError(f"The held residual variances lack the sites {listed(lacking, 3)}.")
        matrices = np.array([_matrix(RESIDUAL, values[i], [q]) for i in range(len(sites))])
    else:
        matrices = np.array([_matrix(RESIDUAL, value, [q])] * len(sites))
    if np.linalg.eigvalsh(matrices).min() <= 0:
        raise ValueError("A residual variance that is held must be positive.")
    return matrices


def _matrix(key: Key, value: Any, blocks: list[int]) -> np.ndarray:
    size = sum(blocks)
    wanted = "a number" if size == 1 else f"a {size} x {size} matrix"
    try:
        matrix = np.atleast_2d(np.asarray(value, float))
    except (TypeError, ValueError):
        raise ValueError(
            f"The held variance of {key!r} must be {wanted}, not {value!r:.60}."
        ) from None
    if matrix.shape != (size, size) or not np.isfinite(matrix).all():
        raise ValueError(f"The held variance of {key!r} must be {wanted}, not {value!r:.60}.")
    rounding = 1e-8 * abs(matrix).max()
    if abs(matrix - matrix.T).max() > rounding or np.linalg.eigvalsh(matrix)[0] < -rounding:
        if size == 1:
            problem = "is negative"
        else:
            problem = "is not symmetric and positive semi-definite"
        raise ValueError(f"The held variance of {key!r} {problem}.")
    if np.any(matrix[block_diag(*(np.ones((each, each)) for each in blocks)) == 0]):
        raise ValueError(
            f"The held matrix of {key!r} has a covariance that the formula leaves out."
        )
    return matrix
