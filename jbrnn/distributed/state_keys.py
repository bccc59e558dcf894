"""The keys under which a checkpoint holds a network's state. docs/format.md lists them.

The keys form a tree of the same structure as the state, with a string in place of each array. Many
keys are numbered in the order in which this module asks for them, so that order is the file format.

A file holds three things differently from the state. The parameters are two entries, the weights
and the thresholds. The gains of inducing rows are two entries, the first gain and any others. The
log has only the epochs so far.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jbrnn import lm
from jbrnn.auto.network_trial import Baseline, Notes
from jbrnn.core.trees import PyTree
from jbrnn.inference import newton
from jbrnn.inference.block_ascent import BlockState
from jbrnn.inference.reml import REMLState
from jbrnn.inference.state import Best, Hyperparameters, Point, State
from jbrnn.inference.variational import VariationalState


def keys(state: State) -> State:
    """Returns the key of each array in `as_written`."""
    optimizer = state.optimizer
    point, round_end, notes = _point_keys("now/point", state.hyper.latent, state.notes)
    optimizer_keys: Any = lm.State._make(
        (
            point.params,
            "now/mu",
            "now/epochs",
            "now/status",
            _NumberedKeys("now/damping").of(optimizer.damping),
            _NumberedKeys("now/watch", "level", "idle").of(optimizer.stopping),
        )
    )
    best = None
    if state.best is not None:
        best_point, _, _ = _point_keys("now/kept/point", state.hyper.latent, None)
        best = Best._make((best_point, "now/kept/loss", "now/kept/epochs"))
    log = jax.tree.map(lambda _: "log", state.log)
    is_tied = None
    if state.is_tied is not None:
        is_tied = "now/tied"
    return State._make(
        (optimizer_keys, point.hyper, "now/gamma", log, is_tied, best, round_end, notes)
    )


def optional(first: State) -> dict[str, np.ndarray]:
    """Returns the keys that a file may lack, with their values in the first state."""
    latent = first.hyper.latent
    if not isinstance(latent, REMLState) or latent.memory is None:
        return {}
    defaults: dict[str, np.ndarray] = {}
    for prefix in ("now/point", "now/kept/point"):
        memory_keys = _NumberedKeys(f"{prefix}/memory").of(latent.memory)
        defaults |= zip(memory_keys, jax.device_get(latent.memory), strict=True)
    return defaults


def as_written(state: State) -> State:
    """Returns a state of the host as a file has it, with the log of the epochs so far."""
    weight_count = state.hyper.occam.shape[-1]

    def weights_and_thresholds(params: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(np.split(params, [weight_count], axis=-1))

    def first_and_others(gains: np.ndarray) -> tuple[np.ndarray, ...]:
        if gains.shape[-2] == 1:
            return (gains[..., 0, :],)
        return gains[..., 0, :], gains[..., 1:, :]

    rows = state.log.rows[..., : state.steps.max(), :]
    return _changed(state, weights_and_thresholds, first_and_others, rows)


def as_read(written: State, epochs: int) -> State:
    """Undoes `as_written`, with room in the log for so many epochs."""

    def joined_gains(parts: tuple[np.ndarray, ...]) -> np.ndarray:
        first, *others = parts
        return np.concatenate([first[..., None, :], *others], axis=-2)

    rows = written.log.rows
    padding = [(0, 0)] * rows.ndim
    padding[-2] = (0, epochs - rows.shape[-2])
    joined_params = functools.partial(np.concatenate, axis=-1)
    return _changed(written, joined_params, joined_gains, np.pad(rows, padding))


class _NumberedKeys:
    """Keys that number the arrays under one prefix, of which the first may have names."""

    def __init__(self, prefix: str, *names: str) -> None:
        labels = itertools.chain(names, itertools.count(len(names)))
        self._keys = (f"{prefix}/{label}" for label in labels)

    def next(self) -> Any:
        """Returns the next key."""
        return next(self._keys)

    def of(self, tree: PyTree) -> PyTree:
        """Returns the tree with the next keys in place of its leaves."""
        return jax.tree.map(lambda _: self.next(), tree)


def _point_keys(prefix: str, latent: PyTree, notes: Notes | None) -> tuple[Point, Any, Any]:
    """Returns the keys of a point, and those of the round's end and of the notes."""
    numbered = _NumberedKeys(f"{prefix}/kernel")
    latent_keys: Any = None
    round_end = None
    notes_keys = None
    if isinstance(latent, VariationalState):
        latent_keys, round_end = _variational_keys(numbered, latent)
    elif isinstance(latent, REMLState):
        latent_keys, score, round_end = _reml_keys(numbered, latent)
        memory_keys = _NumberedKeys(f"{prefix}/memory").of(latent.memory)
        latent_keys = latent_keys._replace(memory=memory_keys)
    elif isinstance(latent, BlockState):
        latent_keys = _NumberedKeys(f"{prefix}/blocks").of(latent)
        round_end = f"{prefix}/round_end"
    if notes is not None:
        baseline, baseline_score, _ = _reml_keys(numbered, latent)
        beta = numbered.next()
        thresholds = numbered.next()
        notes_keys = Notes(score, Baseline(baseline, baseline_score, beta, thresholds))
    hyper = f"{prefix}/alpha", f"{prefix}/noise/beta", f"{prefix}/pull", latent_keys
    params = f"{prefix}/theta", f"{prefix}/noise/cuts"
    return Point._make((params, Hyperparameters._make(hyper))), round_end, notes_keys


def _reml_keys(numbered: _NumberedKeys, state: REMLState) -> tuple[REMLState, Any, Any]:
    """Returns the state's keys, and those of the referee's score and of the round's end."""
    values = numbered.next()
    sites = numbered.of(state.sites)
    step = newton.Step(
        mu=numbered.next(),
        gradient=numbered.next(),
        change=numbered.next(),
        predicted=numbered.next(),
        effective=numbered.next(),
    )
    log_evidence = numbered.next()
    score = numbered.next()
    rounds = numbered.next()
    round_end = numbered.next()
    return REMLState(values, sites, step, log_evidence, rounds), score, round_end


def _variational_keys(
    numbered: _NumberedKeys, state: VariationalState
) -> tuple[VariationalState, Any]:
    """Returns the state's keys, and that of the round's end."""
    gains: Any = (numbered.next(),)
    v = numbered.next()
    params = numbered.next()
    inverse_factors = numbered.of(state.inverse_factors)
    objective = numbered.next()
    round_end = numbered.next()
    if state.gains.shape[-2] > 1:
        gains += (numbered.next(),)
    return VariationalState(gains, v, params, inverse_factors, objective), round_end


def _changed(
    state: State, of_params: Callable[[Any], Any], of_gains: Callable[[Any], Any], rows: Any
) -> State:
    """Returns the state with a change made to each point, and with these rows in its log."""

    def of_point(point: Point) -> Point:
        latent = point.hyper.latent
        if isinstance(latent, VariationalState):
            latent = latent._replace(gains=of_gains(latent.gains))
        return Point(of_params(point.params), point.hyper._replace(latent=latent))

    best = state.best
    if best is not None:
        best = best._replace(point=of_point(best.point))
    log = dataclasses.replace(state.log, rows=rows)
    return state.at(of_point(state.point))._replace(best=best, log=log)
