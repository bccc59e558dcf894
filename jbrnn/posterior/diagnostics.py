"""What a fitted function shows at some rows: which inputs matter, and what it has missed."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import numerics, rows, scaling, trees
from jbrnn.core.rows import Rows
from jbrnn.kernels.distances import squared_distances
from jbrnn.kernels.stationary import Stationary
from jbrnn.latent.posterior import LatentPosterior
from jbrnn.posterior import members
from jbrnn.posterior.model import Model
from jbrnn.runtime import device

_ROWS = 256  # A sample of this size serves wherever each row meets many others.
_SECANT = 0.5  # In scaled units, for the slope of a kernel with steps.


def ranks_inputs(member: Model) -> bool:
    """Returns whether the fit has learned a weight of its own for each input."""
    stationary = [k for k in member.terms.multiplicands if isinstance(k, Stationary)]
    has_lengths = any(jnp.ndim(kernel.length) for kernel in stationary)
    return member.partition.has_axes or has_lengths or member.calibration is not None


def relevance(member: Model, data: Rows) -> Array:
    """Returns the outputs' root-mean-square slope along each input, over these scaled rows."""

    def of_row(x: Array) -> Array:
        return member.mean_function.apply(member.params, x[None])[0]

    def term(part: Rows) -> Array:
        gradients = jax.vmap(jax.jacrev(of_row))(trees.varying_like(part.x, member.params))
        if member.latent is not None:
            gradients += _gradients_of_latent(member.latent, part.x)
        return rows.sums(jnp.mean(gradients**2, axis=1), part.weights)

    deviations = jnp.sign(member.x_scaling.scale)
    if member.latent is not None:  # Its indicators are not scaled.
        deviations *= scaling.standard(data.x, data.weights, data.axis).scale
        data = rows.sample(data, _ROWS)
    chunk = device.chunk_rows(member.outputs * (member.inputs + 100) * data.x.dtype.itemsize)
    mean_squares = rows.total(term, data, chunk=chunk) / rows.count(data.weights, data.axis)
    return jnp.where(deviations > 0, deviations * numerics.safe_sqrt(mean_squares), 0)


def residual_correlation(member: Model, data: Rows) -> Array | None:
    """Returns that of a plain network's residuals with those of the nearest other rows."""
    if member.latent is not None or not member.likelihood.has_additive_noise:
        return None
    member, sample = lax.stop_gradient((member, rows.sample(data, _ROWS)))
    fitted = members.of_winner(lambda m: m.mean_function.apply(m.params, sample.x), member)
    residuals = rows.mask(sample.y - fitted, sample.weights)
    squares = squared_distances(sample.x, sample.x)
    is_other = (squares > jnp.finfo(squares.dtype).eps) & (sample.weights > 0)[None]
    nearest = jnp.where(is_other, squares, jnp.inf).argmin(axis=1)
    total = jnp.sum(residuals**2, axis=0) + jnp.finfo(squares.dtype).tiny
    differences = jnp.sum(rows.mask(residuals - residuals[nearest], sample.weights) ** 2, axis=0)
    return jnp.where(total > 1e-20, 1 - differences / (2 * total), 0)


def _gradients_of_latent(latent: LatentPosterior, x: Array) -> Array:
    """Returns those of its mean at each row, (n, q, p)."""
    terms = latent.terms
    centers, weights = latent.expansion()
    features = terms.features(centers)

    def total(x: Array, is_output: Array) -> Array:
        crosses = terms.matrices(terms.features(x, _SECANT), features)
        return jnp.sum(terms.times(crosses, weights) @ is_output)

    each_output = trees.varying_like(jnp.eye(len(latent.weights), dtype=x.dtype), x)
    gradients = lax.map(functools.partial(jax.grad(total), x), each_output)
    return jnp.nan_to_num(gradients).swapaxes(0, 1)
