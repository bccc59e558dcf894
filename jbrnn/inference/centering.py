"""The posterior's mean for a network of classes, which is not its mode.

Rows on the right side of a boundary forbid smaller weights and allow larger ones, so the posterior
is skewed. A normal about the mode gives the forbidden side half its mass, and the probabilities
averaged over it are too timid. So the normal keeps its covariance, and moves to where it is nearest
to the linearized network's posterior. Its shift d minimises

    E[F(mode + d + e)] - d' grad F(mode),   e ~ normal(0, H^-1).

The second term is 0 once the fit has converged.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import numerics, quadrature, rows, trees
from jbrnn.core.rows import Rows
from jbrnn.inference import linearized
from jbrnn.inference.laplace import Laplace
from jbrnn.inference.state import Point
from jbrnn.inference.training import Training
from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.noise import Noise
from jbrnn.lm.iterative import SampledCovariance
from jbrnn.runtime import device

_STEPS = 6  # Of conjugate gradients. The covariance is nearly the inverse Hessian, so few do.
_NODES = 64  # Few, because their errors average out over the rows.


class _Search(NamedTuple):
    """Nonlinear conjugate gradients, by Fletcher and Reeves."""

    shift: Array
    direction: Array
    squared_gradient: Array


def expected_loss(
    likelihood: Likelihood, f: Array, factors: Array, y: Array, weights: Array, noise: Noise
) -> Array:
    """Returns the loss, averaged over outputs of mean f whose covariances have these factors."""
    nodes, node_weights = quadrature.about(f, factors, _NODES)
    return node_weights @ jax.vmap(lambda f: likelihood.loss_of_rows(f, y, weights, noise)[0])(
        nodes
    )


def shift(training: Training, point: Point, approximation: Laplace) -> Array:
    """Returns the way from the mode of the weights to their mean, (m,)."""
    mean = training.mean
    likelihood = training.likelihood
    covariance = approximation.inverse.covariance
    precision = training.partition.precision(point.hyper.alpha)
    mode = point.params[: mean.size]
    noise = training.noise_at(point)
    precondition: Callable[[Array], Array] = covariance.matvec
    if isinstance(covariance, SampledCovariance):
        precondition = training.method.solver.preconditioner(approximation.linearization, precision)
    numbers = training.outputs * (covariance.numbers_per_output(mean.size) + 4 * _NODES)
    numbers += 4 * _NODES * training.rows.y.shape[1]
    chunk = device.chunk_rows(numbers * mode.dtype.itemsize)

    def output_factors(x: Array) -> Array:
        jacobian, of_coordinates = linearized.jacobian_with_covariance(
            mean.function, mean.weights(mode), x, covariance
        )
        return linalg.cholesky_each(of_coordinates.of_outputs(jacobian))

    def objective(shift: Array, part: Rows) -> Array:
        x, factors = part.x
        at = trees.varying_like(mode, shift)
        f, change = jax.jvp(lambda weights: mean.outputs(weights, x), [at], [shift])
        at_mode = jax.grad(lambda f: likelihood.loss_of_rows(f, part.y, part.weights, noise)[0])(f)
        expected = expected_loss(likelihood, f + change, factors, part.y, part.weights, noise)
        return expected - jnp.vdot(at_mode, change)

    def gradient(shift: Array) -> Array:
        by_shard = trees.varying_like(shift, data)
        of_rows = rows.total(lambda part: jax.grad(objective)(by_shard, part), data, chunk=chunk)
        return of_rows + precision * shift

    def improve(search: _Search, _: None) -> tuple[_Search, None]:
        here = gradient(search.shift)
        descent = -precondition(here)
        squared_gradient = -here @ descent
        direction = descent + _ratio(squared_gradient, search.squared_gradient) * search.direction
        curvature = direction @ jax.jvp(gradient, [search.shift], [direction])[1]
        moved = search.shift + _ratio(-here @ direction, curvature) * direction
        return _Search(moved, direction, squared_gradient), None

    x = training.rows.x
    data = training.rows._replace(x=(x, rows.each(output_factors, x, chunk=chunk)))
    zeros = jnp.zeros_like(mode)
    first = trees.varying_like(_Search(zeros, zeros, zeros[0]), (mode, covariance))
    last, _ = lax.scan(improve, first, length=_STEPS)
    return last.shift


def _ratio(numerator: Array, denominator: Array) -> Array:
    """Returns the ratio, or 0 once there is nothing left to gain."""
    is_positive = denominator > jnp.finfo(denominator.dtype).eps ** 2
    return numerics.safe_divide(numerator, jnp.where(is_positive, denominator, 0))
