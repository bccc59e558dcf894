"""The one place where a model's members are taken in turn, and where their results are combined.

An ensemble's posterior is an equal mixture of its members'. Each member is its network's fit, or
ridge regression where that has beaten the network.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import chex
import jax
import numpy as np
from jax import Array, lax

from jbrnn.core import checks, rows, trees
from jbrnn.posterior.model import Model
from jbrnn.runtime import device

T = TypeVar("T")
R = TypeVar("R")

_BYTES_FOR_CHUNKS = 2**31  # What one member works with, a chunk of rows at a time.


def count(model: Model, name: str = "model") -> int:
    """Returns how many members a model has. It refuses anything but one fit's result."""
    if not isinstance(model, Model):
        raise ValueError(
            f"{name} must be the result of a fit by jbrnn.fit, not a {type(model).__name__}. Other "
            "results go to xcm.predict, baselines.predict or upscale.apply."
        )
    checks.held(model.dtype)
    if model.members > 1 and model.status.shape == (model.members,):
        return model.members
    checks.single(model.status, name)
    return 1


def checked(model: Model) -> Model:
    """Checks a model, and returns it without any alternative that it is known not to need."""
    count(model)
    is_chosen = choices_of_ridge(model)
    if is_chosen is not None and not is_chosen.any():
        return model.without_ridge_regression()
    return linear_if_chosen(model)


def linear_if_chosen(model: Model) -> Model:
    """Returns the linear model if it is known to have won in every member, and else the model."""
    is_chosen = choices_of_ridge(model)
    if is_chosen is not None and is_chosen.all():
        return model.as_ridge_regression()
    return model


def choices_of_ridge(model: Model) -> np.ndarray | None:
    """Returns whether ridge regression has won in each member, if the host can know that."""
    if model.ridge is None or not device.is_at_hand(model.ridge.choice):
        return None
    return np.asarray(jax.device_get(model.ridge.choice), bool)


def stacked(model: Model) -> Model:
    """Returns the model with a leading axis for its members, also if there is only one."""
    if model.status.ndim:
        return model
    return jax.tree.map(lambda leaf: leaf[None], model)


def first(model: Model) -> Model:
    """Returns the first member, for what all members share."""
    if model.status.ndim:
        return trees.take(model, 0)
    return model


def of_winner(function: Callable[..., T], member: Model, *arguments: Any) -> T:
    """Calls a function of one member, with its network or with ridge regression."""
    if member.ridge is None:
        return function(member, *arguments)
    return lax.cond(
        member.ridge.is_chosen,
        lambda: function(member.as_ridge_regression(), *arguments),
        lambda: function(member.without_ridge_regression(), *arguments),
    )


def each(function: Callable[..., T], model: Model, *by_member: Any) -> T:
    """Maps a function over the members and any other arguments. The results get a leading axis."""
    of_member = functools.partial(of_winner, function)
    if model.status.ndim:
        return device.batch(of_member, model, *by_member, bytes_each=_BYTES_FOR_CHUNKS)
    return jax.tree.map(lambda leaf: leaf[None], of_member(model, *trees.take(by_member, 0)))


def each_by_rows(function: Callable[[Model, R], T], model: Model, data: R, numbers: int) -> T:
    """Returns `each` for a function of some rows, which works with so many numbers for each."""
    chunk = max(device.chunk_rows(numbers * model.beta.dtype.itemsize), model.rows_at_once)

    def of_member(member: Model) -> T:
        return rows.each(functools.partial(function, member), data, chunk=chunk)

    return each(of_member, model)


def mixed_moments(means: Array, variances: Array) -> tuple[Array, Array]:
    """Returns the mean and the variance of the mixture, from those of each member."""
    chex.assert_equal_shape([means, variances])
    return means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0)


def mixed_covariance(means: Array, covariances: Array) -> Array:
    """Returns the covariance of the mixture, from each member's mean and covariance."""
    deviations = means - means.mean(axis=0, keepdims=True)
    return (covariances.sum(axis=0) + deviations.T @ deviations) / len(means)


def drawn_in_turn(draw: Callable[[Model, Array], T], key: Array, model: Model, draws: int) -> T:
    """Returns draws from the mixture. `draw(member, keys)` gives one for each of its keys."""
    size = math.prod(model.status.shape)
    by_member = each(draw, model, jax.random.split(key, (size, -(-draws // size))))
    return jax.tree.map(lambda leaf: lax.collapse(leaf.swapaxes(0, 1), 0, 2)[:draws], by_member)
