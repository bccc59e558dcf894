"""What a fitted function shows at some rows: which inputs matter, and what it has missed."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.brnn.model import Model
from jbrnn.brnn.process import inputs
from jbrnn.core import device, rows, scaling, trees
from jbrnn.core.rows import Rows
from jbrnn.kernels.stationary import Stationary, squared_distances
from jbrnn.likelihoods.continuous import Continuous

_ROWS = 256  # A sample of this size serves wherever each row meets many others.


def ranks_inputs(member: Model) -> bool:
    """Whether the fit has learned a weight of its own for each input."""
    terms = member._process and member._process.terms
    factors = terms.factors if terms else []
    has_lengths = any(isinstance(k, Stationary) and jnp.ndim(k.length) for k in factors)
    return member._prior.has_axes or has_lengths or bool(terms and terms.automatic)


def relevance(member: Model, data: Rows) -> Array:
    """The outputs' root-mean-square slope along each input, over these scaled rows."""
    network, params = member._network, member.params

    def slopes(x: Array) -> Array:
        slope = jax.jacrev(lambda row: network.apply(params, row[None])[0])
        return jax.vmap(slope)(trees.varying_like(x, params))

    def term(part: Rows) -> Array:
        own = slopes(part.x) + (0 if member._process is None else _kernel_slopes(member, part.x))
        return rows.sums(jnp.mean(own**2, axis=1), part.weights)

    unit = jnp.sign(member.x_scaling.scale)
    if member._process is not None:  # Its indicators are not scaled.
        unit *= scaling.standard(data.x, data.weights, data.axis).scale
        data = rows.sample(data, _ROWS)
    chunk = device.chunk_rows(network.outputs * (data.x.shape[1] + 100) * data.x.dtype.itemsize)
    squares = rows.total(term, data, chunk=chunk) / rows.count(data.weights, data.axis)
    return jnp.where(unit > 0, unit * scaling.root(squares), 0)


def pattern(member: Model, data: Rows) -> Array | None:
    """The correlation of a plain network's residuals with those of the nearest other rows."""
    if member._process is not None or not isinstance(member._likelihood, Continuous):
        return None
    params, (x, y, weights, *_) = lax.stop_gradient((member.params, rows.sample(data, _ROWS)))
    residuals = rows.mask(y - member._network.apply(params, x), weights)
    squares = squared_distances(x, x)
    nearest = jnp.where(
        (squares > jnp.finfo(x.dtype).eps) & (weights > 0)[None], squares, jnp.inf
    ).argmin(axis=1)
    sizes = jnp.sum(residuals**2, axis=0) + jnp.finfo(x.dtype).tiny
    apart = jnp.sum(rows.mask(residuals - residuals[nearest], weights) ** 2, axis=0)
    return jnp.where(sizes > 1e-20, 1 - apart / (2 * sizes), 0)


def _kernel_slopes(member: Model, x: Array) -> Array:
    """(n, q, p)"""
    process, units = member._process, member.x_scaling
    assert process is not None

    def total(x: Array, output: Array) -> Array:
        own = process.terms.features(inputs(units, x)._replace(reach=0.5))
        return jnp.sum(
            process.terms.times(process.terms.each(own, anchors), process.weights) @ output
        )

    anchors = process.terms.features(inputs(units, process.x))
    outputs = trees.varying_like(jnp.eye(len(process.weights), dtype=x.dtype), x)
    return jnp.nan_to_num(lax.map(lambda output: jax.grad(total)(x, output), outputs)).swapaxes(
        0, 1
    )
