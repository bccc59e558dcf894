"""Draws from the Laplace posterior. An ensemble's members take turns."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import checks, numerics
from jbrnn.core.checks import Data
from jbrnn.core.trees import PyTree
from jbrnn.core.warping import Logged
from jbrnn.inference import linearized
from jbrnn.latent.posterior import LatentPosterior
from jbrnn.likelihoods.noise import OutputPosterior
from jbrnn.likelihoods.predictive import exponentiated
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.networks import subset
from jbrnn.posterior import joint, members, more_rows, outputs, undetected
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device

T = TypeVar("T")

_MATRICES = 4  # Between all rows, that a joint draw works with.


@device.of_data
def draw(key: Array, model: Model, x: Data, *, count: int = 100) -> Array:
    """Returns plausible functions, at the rows of x.

    They are the network linearized about its weights, as in `predictive`, and hold no noise. One
    key gives the same functions at any x. With a kernel of your own it does not, since that is
    drawn jointly at the given rows, by a matrix between them.

    Args:
        key, count: A random key, and how many to draw.
        model, x: As in `predict`, with x of shape (n, p).

    Returns:
        y's means in its own units, (count, n) or (count, n, outputs), or the classes'
        probabilities, (count, n, k).
    """
    model = members.checked(model)
    x = more_rows.inputs(model, x)
    if _is_drawn_jointly(model.latent):
        _require_memory_for_matrix(model, len(x))
    return _functions(checks.key(key), model, x, _checked_count(count, model, len(x)))


@device.of_data
def draw_params(key: Array, model: Model, *, count: int = 100) -> PyTree:
    """Returns the weights behind `draw`.

    Where the data says little they stray far, and the network itself is then far from linear in
    them. So its own outputs at these weights scatter more than `draw`'s do.

    Args:
        key, model, count: As in `draw`.

    Returns:
        A pytree like one member's `params`, with a leading axis of `count`.
    """
    members.count(model)
    count = _checked_count(count, model, 0)
    return _weights(
        checks.key(key), members.linear_if_chosen(model).without_ridge_regression(), count
    )


def _checked_count(count: int, model: Model, n: int) -> int:
    count = checks.whole_number("count", count)
    size = count * (model.size + 4 * n * model.outputs) * model.beta.dtype.itemsize
    device.require_memory(size, f"{count:,} draws", "Use a smaller count.")
    return count


def _is_drawn_jointly(latent: LatentPosterior | None) -> bool:
    """Returns whether some kernel has no way to draw a whole function from its prior."""
    if latent is None:
        return False
    return not all(kernel.draws_whole_functions for kernel in latent.terms.kernels)


def _require_memory_for_matrix(model: Model, n: int) -> None:
    values = n * model.outputs
    numbers = values * (_MATRICES * model.members * values + outputs.numbers_per_row(model))
    device.require_memory(
        numbers * model.beta.dtype.itemsize,
        f"A joint draw of {values:,} values from a kernel of your own",
        "Take fewer rows, or predictive(model, x, noise=False) for each row by itself.",
    )


def _latent_sampler(latent: LatentPosterior, z: Array) -> Callable[[Array, Array], Array]:
    """Returns the function from a key and a change of the weights to u less its mean, (n, q)."""
    if not _is_drawn_jointly(latent):
        return latent.sampler(z)
    by_row = latent.at(z)
    variances = jnp.diagonal(by_row.covariance, axis1=1, axis2=2) + by_row.unexplained
    matrix = latent.between(z).reshape(variances.size, variances.size)
    factor = joint.factor(numerics.safe_sqrt(variances), joint.correlations(matrix))

    def draw_latent(key: Array, change: Array) -> Array:
        normals = jax.random.normal(key, (variances.size,), factor.dtype)
        return (factor @ normals).reshape(variances.shape) + by_row.jacobian @ change

    return draw_latent


def _for_each_key(draw_one: Callable[[Array, Array], T], member: Model, keys: Array) -> T:
    """Maps `draw_one(key, change)` over changes of the weights from their posterior mean."""

    def of_key(key: Array) -> T:
        return draw_one(jax.random.fold_in(key, 1), member.covariance.sample(key))

    return lax.map(of_key, keys, batch_size=32 if member.latent is None else 4)


@compiling.program("count")
def _weights(key: Array, model: Model, count: int) -> PyTree:
    def of_member(member: Model, keys: Array) -> PyTree:
        mean, unravel = subset.flat(member.mean_function, member.params)
        if member.shift is not None:
            mean += member.shift
        return _for_each_key(lambda _, change: unravel(mean + change), member, keys)

    return members.drawn_in_turn(of_member, key, model, count)


@compiling.program("count")
def _functions(key: Array, model: Model, x: Array, count: int) -> Array:
    def of_member(member: Model, keys: Array) -> Array:
        z = outputs.scaled(member, x)
        mean = outputs.mean_at(member, z) + outputs.offsets(member, x)
        _, change_of_outputs = linearized.about(member.mean_function, member.params, z)
        draw_latent = None if member.latent is None else _latent_sampler(member.latent, z)
        widening, noise_factor = _calibration(member, x)

        def draw_one(key: Array, change: Array) -> Array:
            deviation = change_of_outputs(change)
            if draw_latent is not None:
                deviation += draw_latent(key, change)
            unseen = undetected.drawn(jax.random.fold_in(key, 1), member, z)
            f = outputs.unless_finite(x, mean + widening * deviation + unseen)
            return model.layout.shaped_as_y(_means_of_y(member, f, noise_factor))

        return _for_each_key(draw_one, member, keys)

    return members.drawn_in_turn(of_member, key, model, count)


def _calibration(member: Model, x: Array) -> tuple[Array | float, Array | None]:
    """Returns what multiplies a draw's deviation from the mean, and the noise's variance."""
    if member.calibration is None:
        return 1.0, None
    fitted = outputs.as_fitted(member, x)
    assert fitted.unexplained is not None
    final = outputs.at(member, x)
    tiny = jnp.finfo(final.mean.dtype).tiny
    before = jnp.maximum(fitted.outputs.variance + fitted.unexplained, tiny)
    return jnp.sqrt(jnp.maximum(final.variance, tiny) / before), final.noise_factor


def _means_of_y(member: Model, f: Array, noise_factor: Array | None) -> Array:
    """Returns y's means for these outputs. Those of an exponential depend on the noise too."""
    if not isinstance(member.y_scaling, Logged):
        return member.likelihood.means_of_rows(f, member.noise, member.y_scaling)
    certain = OutputPosterior(f, linalg.diagonal_matrices(jnp.zeros_like(f)), noise_factor)
    mean, _, noise_std = member.likelihood.member_summary(certain, member.noise, member.y_scaling)
    return exponentiated.in_units_of_y(Predictive(mean=mean, std=noise_std), member.y_scaling).mean
