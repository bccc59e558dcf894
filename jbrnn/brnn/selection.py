"""Choosing among models from the training rows alone, by the evidence or by leaving rows out."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jbrnn.brnn import arguments, driver
from jbrnn.core import checks
from jbrnn.core.checks import Data, Table
from jbrnn.core.status import Status
from jbrnn.networks import modules
from jbrnn.networks.building import Sizes
from jbrnn.networks.network import Network
from jbrnn.posterior import left_out, members
from jbrnn.posterior.model import Model
from jbrnn.posterior.scores import scores
from jbrnn.runtime import compiling, device
from jbrnn.runtime.progress import Progress


class Selection(NamedTuple):
    """The best candidate's model, and every candidate's score in the order given."""

    model: Model
    scores: np.ndarray


@device.of_data
def select(
    key: Array,
    x: Data,
    y: Data,
    *,
    candidates: Iterable[Sizes | Network | Mapping[str, Any]],
    by: str = "evidence",
    progress: Progress = False,
    **settings: Any,
) -> Selection:
    """Fits each candidate and keeps the best. Their shapes differ, so it cannot be traced.

    Args:
        key, x, y: As in `fit`: x is (n, p), and y (n,) or (n, outputs).
        candidates: Values for `neurons`, `Network`s, or dicts of any of `fit`'s arguments.
        by: "evidence" takes the highest log evidence, averaged over any members. "loo" takes the
            lowest `leave_one_out` error: the RMSE for one Gaussian output, and else the log loss.
        progress: As in `fit`. After an interrupted fit, the other candidates score NaN.
        **settings: Arguments of `fit` that the candidates share.

    Returns:
        A `Selection`, with `scores` of shape (candidates,).
    """
    checks.choice("by", by, ("evidence", "loo"))
    changes = _checked_candidates(candidates, settings)
    are_all_normal = True
    for change in changes:  # All are checked before any is fitted.
        parsed, _ = arguments.parse(key, x, y, **settings, **change)
        are_all_normal &= parsed.spec.likelihood.has_normal_noise and parsed.table.outputs == 1
    if compiling.traced(parsed):
        raise ValueError("select chooses among shapes, so it cannot run under jit, vmap or grad.")
    measure = "rmse" if are_all_normal else "log_loss"

    best = None
    least_loss = np.inf
    all_scores = np.full(len(changes), np.nan)
    for i, change in enumerate(changes):
        parsed, layout = arguments.parse(key, x, y, **settings, **change)
        model = driver.run(parsed, layout, progress)
        if by == "evidence":
            all_scores[i] = np.mean(jax.device_get(model.log_evidence))
            loss = -all_scores[i]
        else:
            all_scores[i] = jax.device_get(_error(members.checked(model), parsed.table, measure))
            loss = all_scores[i]
        if best is None or loss < least_loss:
            best = model
            least_loss = np.nan_to_num(loss, nan=np.inf)
        if Status.INTERRUPTED in jax.device_get(model.status):
            break
    assert best is not None
    return Selection(best, all_scores)


def _checked_candidates(candidates: Any, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns each candidate as the arguments of `fit` that are its own."""
    changes = []
    for candidate in candidates if isinstance(candidates, Iterable) else ():
        if isinstance(candidate, Mapping):
            changes.append(dict(candidate))
        elif isinstance(candidate, Network) or modules.is_module(candidate):
            changes.append({"network": candidate})
        else:
            changes.append({"neurons": candidate})
    if not changes:
        raise ValueError("candidates must list at least one size, as in [2, 4, (8, 8)].")
    given_twice = set(settings) & set().union(*changes)
    if given_twice:
        raise ValueError(f"The candidates set {min(given_twice)} themselves. Leave it out.")
    if any("weights" in change for change in changes):
        raise ValueError("Scores compare only on the same rows. Pass weights to select itself.")
    return changes


@compiling.program("measure")
def _error(model: Model, table: Table, measure: str) -> Array:
    predicted = left_out.of_table(model, table)
    data = table.rows()
    y = data.y if model.classes else data.y.reshape(predicted.mean.shape)
    return scores(predicted, y, data.weights)[measure].sum()
