"""The writer and the reader of a fit's state in a checkpoint. docs/format.md lists the keys.

Two arrays of a state are two entries each: the parameters and the gains of inducing rows.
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
            _Numbers("now/damping").of(optimizer.damping),
            _Numbers("now/watch", "level", "idle").of(optimizer.stopping),
        )
    )
    best = None
    if state.best is not None:
        best_point, _, _ = _point_keys("now/kept/point", state.hyper.latent, None)
        best = Best._make((best_point, "now/kept/loss", "now/kept/epochs"))
    log = jax.tree.map(lambda _: "log", state.log)
    is_tied = None if state.is_tied is None else "now/tied"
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
        memory_keys = _Numbers(f"{prefix}/memory").of(latent.memory)
        defaults |= zip(memory_keys, jax.device_get(latent.memory), strict=True)
    return defaults


def as_written(state: State) -> State:
    """Returns a state of the host as a file has it, with the log of the epochs so far."""
    m = state.hyper.occam.shape[-1]

    def in_two(params: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(np.split(params, [m], axis=-1))

    def first_and_others(gains: np.ndarray) -> tuple[np.ndarray, ...]:
        if gains.shape[-2] == 1:
            return (gains[..., 0, :],)
        return gains[..., 0, :], gains[..., 1:, :]

    rows = state.log.rows[..., : state.steps.max(), :]
    return _changed(state, in_two, first_and_others, rows)


def as_read(written: State, epochs: int) -> State:
    """Undoes `as_written`, with room in the log for so many epochs."""

    def joined_gains(parts: tuple[np.ndarray, ...]) -> np.ndarray:
        first, *others = parts
        return np.concatenate([first[..., None, :], *others], axis=-2)

    rows = written.log.rows
    padding = [*[(0, 0)] * (rows.ndim - 2), (0, epochs - rows.shape[-2]), (0, 0)]
    joined_params = functools.partial(np.concatenate, axis=-1)
    return _changed(written, joined_params, joined_gains, np.pad(rows, padding))


class _Numbers:
    """Keys that number the arrays under one prefix, of which the first may have names."""

    def __init__(self, prefix: str, *names: str) -> None:
        labels = itertools.chain(names, itertools.count(len(names)))
        self._keys = (f"{prefix}/{label}" for label in labels)

    def next(self) -> Any:
        return next(self._keys)

    def of(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda _: self.next(), tree)


def _point_keys(prefix: str, latent: PyTree, notes: Notes | None) -> tuple[Point, Any, Any]:
    """Returns the keys of a point, and those of the round's end and of the notes."""
    numbers = _Numbers(f"{prefix}/kernel")
    latent_keys: Any = None
    round_end = None
    notes_keys = None
    if isinstance(latent, VariationalState):
        latent_keys, round_end = _variational_keys(numbers, latent)
    elif isinstance(latent, REMLState):
        latent_keys, score, round_end = _reml_keys(numbers, latent)
        latent_keys = latent_keys._replace(memory=_Numbers(f"{prefix}/memory").of(latent.memory))
    elif isinstance(latent, BlockState):
        latent_keys = _Numbers(f"{prefix}/blocks").of(latent)
        round_end = f"{prefix}/round_end"
    if notes is not None:
        baseline, baseline_score, _ = _reml_keys(numbers, latent)
        beta = numbers.next()
        thresholds = numbers.next()
        notes_keys = Notes(score, Baseline(baseline, baseline_score, beta, thresholds))
    hyper = f"{prefix}/alpha", f"{prefix}/noise/beta", f"{prefix}/pull", latent_keys
    params = f"{prefix}/theta", f"{prefix}/noise/cuts"
    return Point._make((params, Hyperparameters._make(hyper))), round_end, notes_keys


def _reml_keys(numbers: _Numbers, state: REMLState) -> tuple[REMLState, Any, Any]:
    """Returns the state's keys, and those of the referee's score and of the round's end."""
    values = numbers.next()
    sites = numbers.of(state.sites)
    step = newton.Step(
        mu=numbers.next(),
        gradient=numbers.next(),
        change=numbers.next(),
        predicted=numbers.next(),
        effective=numbers.next(),
    )
    log_evidence = numbers.next()
    score = numbers.next()
    rounds = numbers.next()
    round_end = numbers.next()
    return REMLState(values, sites, step, log_evidence, rounds), score, round_end


def _variational_keys(numbers: _Numbers, state: VariationalState) -> tuple[VariationalState, Any]:
    """Returns the state's keys, and that of the round's end."""
    gains: Any = (numbers.next(),)
    v = numbers.next()
    params = numbers.next()
    inverse_factors = numbers.of(state.inverse_factors)
    objective = numbers.next()
    round_end = numbers.next()
    if state.gains.shape[-2] > 1:
        gains += (numbers.next(),)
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

    best = state.best and state.best._replace(point=of_point(state.best.point))
    log = dataclasses.replace(state.log, rows=rows)
    return state.at(of_point(state.point))._replace(best=best, log=log)
