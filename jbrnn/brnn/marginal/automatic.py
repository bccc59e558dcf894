"""How the automatic model takes its rows, and where it starts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn import ridge
from jbrnn.brnn.arguments import Arguments
from jbrnn.brnn.marginal import pilot
from jbrnn.brnn.marginal.counting import Counting
from jbrnn.brnn.problem import Problem
from jbrnn.core import rows, scaling, trees, warping
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.core.warping import Logged, Units
from jbrnn.kernels.automatic import LINEAR, SMOOTH
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods import Gaussian
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.networks.dense import Layers
from jbrnn.networks.fixed import Fixed


def counting(arguments: Arguments, raw: Rows) -> Counting:
    """Returns how the rows count. Only the automatic model does not take their weights' word."""
    terms, config = arguments.kernel, arguments.config
    if terms is None or not terms.are_calibrated:
        return Counting.at_face_value(raw)
    return Counting.of(raw, config.sample, are_classes=isinstance(config.likelihood, Classes))


def y_scaling(arguments: Arguments, raw: Rows, x_scaling: Units, usual: Units) -> Units:
    """The automatic model takes the logarithm of a positive y where the evidence calls for it."""
    terms, config = arguments.kernel, arguments.config
    kernel = None if terms is None or not terms.automatic else pilot.without_length(terms)
    if kernel is None or config.likelihood != Gaussian() or arguments.beta is not None:
        return usual
    # Fixed effects and known variances are in y's own units.
    if config.has_gaps or isinstance(config.network, Fixed) or raw.noise is not None:
        return usual
    low, high = rows.extremes(raw.y.reshape(len(raw.y), -1), raw.weights, raw.axis)
    if arguments.validation is not None:
        _, y, weights, axis, _ = trees.cast(arguments.validation.rows(), low.dtype)
        low = jnp.minimum(low, rows.extremes(y.reshape(len(y), -1), weights, axis)[0])
    x, y, weights, *_ = rows.sample(raw, config.sample)
    sample = Rows(rows.mask(x_scaling.apply(x), weights), y.reshape(len(y), -1), weights)
    ceiling = pilot.ceilings(kernel, x_scaling, sample, low, high).reshape(usual.scale.shape)
    spread = scaling.standard(warping.logarithm(raw.y, ceiling), raw.weights, raw.axis).invertible()
    return Logged(center=spread.center, scale=spread.scale, ceiling=ceiling)


def variances(
    problem: Problem, terms: Terms, data: Rows, variance: Array
) -> tuple[Array, list[Array]]:
    """The noise's and each term's. The linear term is ridge regression's, and the rest share what
    that leaves.

    From a smaller start it would miss a signal along a direction in which x hardly varies.
    """
    linear, whole = jnp.zeros_like(variance), variance
    if isinstance(problem.config.likelihood, Continuous | Classes):
        found, scale = ridge.fit(data), scaling.standard(data.x, data.weights).scale
        linear, left = found.prior * jnp.sum(scale**2), jnp.maximum(found.noise, 1e-6 * variance[0])
        if isinstance(problem.config.likelihood, Classes):  # From probabilities to log odds.
            linear = jnp.median(linear / found.noise, keepdims=True) * jnp.pi**2 / 3
        else:
            variance = jnp.minimum(left, variance)
    each = [variance * (1 if name == SMOOTH else 0.1) for name in terms.names]
    if terms.names[0] == LINEAR:
        each[0] = jnp.maximum(each[0], linear)
    each = list(map(jnp.maximum, each, least_variances(terms, data) * whole[None]))
    return jnp.minimum(0.3, most_noise(terms, data)) * variance, each


def most_noise(terms: Terms, data: Rows) -> Array | float:
    """As a share of y's variance. A handful of rows cannot show noise, so they are reproduced."""
    return jnp.minimum(10, (data.weights.sum() / 12) ** 4) if terms.automatic else 10.0


def least_variances(terms: Terms, data: Rows) -> Array:
    """As shares of y's, (terms, 1). A plane through a handful of rows does not show y to be one."""
    n, is_smooth = data.weights.sum(), np.array(terms.names) == SMOOTH
    share = jnp.where(n < 30, jnp.minimum(0.5, (4 / n) ** 4), 0)
    return jnp.where(is_smooth[:, None] & terms.automatic, share, 0)


def silenced(params: PyTree) -> PyTree:
    """Returns a built-in network's weights with those of its last layer at 0."""

    def of_layers(node: PyTree) -> PyTree:
        if not isinstance(node, Layers):
            return node
        return node._replace(weights=(*node.weights[:-1], jnp.zeros_like(node.weights[-1])))

    return jax.tree.map(of_layers, params, is_leaf=lambda node: isinstance(node, Layers))
