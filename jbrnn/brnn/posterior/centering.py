"""The posterior's mean for classes, which is not its mode.

Rows on the right side of a boundary forbid smaller weights and allow larger ones, so the posterior
is skewed. A normal about the mode gives the forbidden side half its mass, and the probabilities
averaged over it are too timid. So the normal keeps its covariance and moves to where it is nearest
the linearized network's posterior: the shift minimises F's mean over the normal, less F's slope at
the mode, which is 0 once the fit has converged.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.brnn.posterior import linearized
from jbrnn.brnn.problem import Problem
from jbrnn.core import device, linalg, quadrature, rows, trees
from jbrnn.core.axes import Axis
from jbrnn.likelihoods import Likelihood, Noise
from jbrnn.lm import Covariance, Iterative, Linearization

_STEPS = 6  # Of conjugate gradients. The covariance is nearly the inverse Hessian, so few do.
_NODES = 64  # Few, because their errors average out over the rows.


class _Spread(NamedTuple):
    """Training rows, with a square root of their outputs' covariance."""

    x: Array
    y: Array
    weights: Array
    axis: Axis | None
    root: Array


def mean_loss(
    likelihood: Likelihood, f: Array, root: Array, y: Array, weights: Array, noise: Noise
) -> Array:
    """The rows' term in F, averaged over outputs of mean f and covariance root root'."""
    points, shares = quadrature.about(f, root, _NODES)
    return shares @ jax.vmap(lambda f: likelihood._loss(f, y, weights, noise)[0])(points)


def shift(problem: Problem, at: Linearization, alpha: Array, covariance: Covariance) -> Array:
    """From the mode of the weights to their mean."""
    params, precision, solver = at.params, problem.partition.precision(alpha), problem.method.solver
    is_rough = isinstance(solver, Iterative)
    inverse = solver._preconditioner(at, precision) if is_rough else covariance.matvec
    network, likelihood = problem.config.network, problem.config.likelihood
    theta, noise, q = params[: len(precision)], problem.noise_at(params), network.outputs
    width = q * (covariance._row_width(len(theta)) + 4 * _NODES)
    width += 4 * _NODES * problem.rows.y.shape[1]
    chunk = device.chunk_rows(width * theta.dtype.itemsize)

    def root(x: Array) -> Array:
        _, jacobian, own = linearized.at(network, problem.weights(theta), x, covariance, None)
        return linalg.square_root(own._of_outputs(jacobian))

    def loss(shift: Array, part: _Spread) -> Array:
        mode = trees.varying_like(theta, shift)
        f, moved = jax.jvp(lambda t: problem.outputs(t, part.x), [mode], [shift])
        slope = jax.grad(lambda f: likelihood._loss(f, part.y, part.weights, noise)[0])(f)
        mean = mean_loss(likelihood, f + moved, part.root, part.y, part.weights, noise)
        return mean - jnp.vdot(slope, moved)

    def gradient(shift: Array) -> Array:
        own = trees.varying_like(shift, data)
        summed = rows.total(lambda part: jax.grad(loss)(own, part), data, chunk=chunk)
        return summed + precision * shift

    def step(carry: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, Array, Array], None]:
        shift, direction, before = carry
        slope = gradient(shift)
        descent = -inverse(slope)
        direction = descent + _ratio(-slope @ descent, before) * direction
        curvature = direction @ jax.jvp(gradient, [shift], [direction])[1]
        shift += _ratio(-slope @ direction, curvature) * direction
        return (shift, direction, -slope @ descent), None

    data = _Spread(*problem.rows[:4], rows.each(root, problem.rows.x, chunk=chunk))
    first = trees.varying_like((0 * theta, 0 * theta, 0 * theta[0]), (theta, covariance))
    return lax.scan(step, first, length=_STEPS)[0][0]


def _ratio(a: Array, b: Array) -> Array:
    """a / b, or 0 once there is nothing left to gain."""
    positive = b > jnp.finfo(b.dtype).eps ** 2
    return jnp.where(positive, a / jnp.where(positive, b, 1), 0)
