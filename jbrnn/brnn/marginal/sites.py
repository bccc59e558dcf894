"""Sites: for each row and output, a normal likelihood that stands in for the real one.

Given the sites, a fit of any likelihood is a Gaussian process with known noise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from jbrnn.core import cells, linalg, quadrature, rows, scaling, trees
from jbrnn.core.rows import Rows
from jbrnn.likelihoods import Likelihood, Noise, StudentT
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.continuous import Continuous

NODES = 128
_REACH = 4.0  # How far a change in a class's site may pull its output in one step.
_DAMPING = 0.7  # The share of a step that all rows can take at once.


class Belief(NamedTuple):
    """Normal distributions over the rows' outputs, (n, q)."""

    mean: Array
    variance: Array


class Sites(NamedTuple):
    """A row's loss is about constant + sum (shift - precision f)^2 / (2 precision)."""

    precision: Array  # (n, q)
    shift: Array
    constant: Array  # (n,)

    @property
    def root(self) -> Array:
        return scaling.root(self.precision)

    def whitened(self, f: Array) -> Array:
        """The residuals of these outputs, in the sites' deviations."""
        return over(self.shift, self.root) - self.root * f


def at(likelihood: Likelihood, belief: Belief, data: Rows, noise: Noise) -> Sites:
    """Exact for normal noise, variational for Student's t and classes, and otherwise Laplace's."""
    (f, variance), weights = belief, data.weights[:, None]
    if isinstance(likelihood, Continuous):
        y, seen = cells.filled(data.y), (~jnp.isnan(data.y)).astype(f.dtype)
        precision, constant = 2 * noise.beta.reshape(1, -1) * seen, 0 * y
        if data.noise is not None:
            precision = over(seen, data.noise)
        if isinstance(likelihood, StudentT):
            nu, squares = likelihood.nu, precision * ((y - f) ** 2 + variance)
            precision *= (trust := (nu + 1) / (nu + squares))
            constant = ((nu + 1) * jnp.log1p(squares / nu) - trust * squares) / 2
        return Sites(weights * precision, weights * precision * y, (weights * constant).sum(1))

    def expansion(f: Array) -> tuple[Array, Array, Array]:
        whiten, sides, _ = likelihood._quadratic(f, data.y, data.weights, noise)
        root = whiten(jnp.zeros_like(f[:, :, None]) + jnp.eye(f.shape[1], dtype=f.dtype)[None])
        score = jnp.sum(root * sides[:, :, :1], axis=1)
        return jnp.sum(root**2, axis=1), score, _losses(likelihood, f, data, noise)

    if not isinstance(likelihood, Classes):
        precision, score, loss = expansion(f)
        return _expanded(f, _floored(precision, 0, weights), score, loss)
    points, shares = _nodes(belief, NODES // 4)
    precision, score, loss = (jnp.tensordot(shares, a, 1) for a in lax.map(expansion, points))
    precision = _floored(precision, score, weights)
    return _expanded(f, precision, score, loss - jnp.sum(precision * variance, axis=1) / 2)


def first(likelihood: Classes, f: Array, data: Rows, noise: Noise) -> Sites:
    """For expectation propagation to start from. A rare class's own curvature is far too low."""
    own = at(likelihood, Belief(f, 0 * f), data, noise)
    precision = jnp.maximum(own.precision, data.weights[:, None] / max(_REACH, f.shape[1]))
    return _expanded(
        f, precision, own.shift - own.precision * f, _losses(likelihood, f, data, noise)
    )


def expected_loss(likelihood: Likelihood, belief: Belief, data: Rows, noise: Noise) -> Array:
    """What the sites of `at` have the slope of, for a likelihood that is not `Continuous`."""

    def loss(f: Array) -> Array:
        return likelihood._loss(f, data.y, data.weights, noise)[0]

    if not isinstance(likelihood, Classes):
        return loss(belief.mean)
    points, shares = _nodes(belief, NODES // 4)
    return shares @ lax.map(loss, points)


def trusted(likelihood: Likelihood, old: Array, new: Array, data: Rows, noise: Noise) -> Array:
    """Each row's step towards `new`, halved until its site at `old` still describes its loss."""
    sites = at(likelihood, Belief(old, 0 * old), data, noise)

    def halve(_: Array, step: Array) -> Array:
        model = sites.constant + jnp.sum(sites.whitened(old + step) ** 2, axis=1) / 2
        holds = _losses(likelihood, old + step, data, noise) <= model + data.weights
        return jnp.where(holds[:, None], step, step / 2)

    return old + lax.fori_loop(0, 24, halve, (new - old) * (1 if old.shape[1] == 1 else _DAMPING))


def best_constant(likelihood: Likelihood, outputs: int, data: Rows, noise: Noise) -> Array:
    """The outputs, (q,), that fit all rows best: Newton's steps, each the best of its halvings."""

    def improve(_: Array, f: Array) -> Array:
        def loss(f: Array) -> Array:
            return likelihood._loss(zeros + f[None], data.y, data.weights, noise)[0]

        sites = at(likelihood, Belief(zeros + f[None], zeros), data, noise)._replace(constant=f)
        step = sites.shift.sum(axis=0) / sites.precision.sum(axis=0) - f
        tried = f[None] + jnp.asarray(0.5 ** np.arange(16)[:, None], f.dtype) * step[None]
        return tried[jnp.nanargmin(jax.vmap(loss)(tried))]

    zeros = jnp.zeros_like(data.y, shape=(len(data.y), outputs))
    return lax.fori_loop(0, 12, improve, zeros[0])


def cavity(belief: Belief, sites: Sites, weights: Array) -> Belief:
    """The belief without the row's site. Of a row that counts several times, one is left out."""
    copies = jnp.maximum(weights, 1)[:, None]
    left = 1 - sites.precision * belief.variance / copies
    variance = belief.variance / jnp.maximum(left, 100 * jnp.finfo(left.dtype).eps)
    score = sites.shift - sites.precision * belief.mean
    return Belief(belief.mean - variance * score / copies, variance)


def propagated(likelihood: Classes, belief: Belief, old: Sites, data: Rows, noise: Noise) -> Sites:
    """A step of expectation propagation: each site gives its cavity the real posterior's moments.

    Laplace's sites vanish for rows that are well classified, and so make the evidence favour too
    small a variance.
    """
    mean, variance = without = cavity(belief, old, data.weights)
    points, shares, logs, log_mass = _tilted(likelihood, without, data.y, noise)
    if mean.shape[1] == 1:
        standard = (points - mean[None]) * lax.rsqrt(variance)[None]
        first, second = (jnp.sum(shares[:, :, None] * standard**k, axis=0) for k in (1, 2))
        score, curvature = first * lax.rsqrt(variance), (1 - second + first**2) / variance
    else:  # The softmax's own derivatives, whose means vary less over few points.
        probs, shares = jnp.exp(logs), shares[:, :, None]
        scores = data.y[None] - probs
        score = jnp.sum(shares * scores, axis=0)
        curvature = jnp.sum(shares * (probs * (1 - probs) - scores**2), axis=0) + score**2
    curvature = jnp.clip(curvature, 0, 0.9 / variance)
    precision = _floored(curvature / (1 - curvature * variance), score, 1)
    weights = data.weights[:, None]
    surprise = abs(score - over(old.shift - old.precision * belief.mean, weights))
    precision = jnp.maximum(precision, surprise / _REACH)
    shift = precision * (mean + variance * score) + score
    precision, shift = (
        before + _DAMPING * (weights * after - before)
        for before, after in ((old.precision, precision), (old.shift, shift))
    )
    copies = jnp.maximum(weights, 1)
    found, grown = Sites(precision, shift, log_mass), 1 + precision * variance / copies
    own = jnp.sum(found.whitened(mean) ** 2 / grown + copies * jnp.log(grown), axis=1) / 2
    return found._replace(constant=-data.weights * log_mass - own)


def log_mass(likelihood: Classes, belief: Belief, y: Array, noise: Noise) -> Array:
    """The log of the probability that the belief gives each row's class."""
    return _tilted(likelihood, belief, y, noise)[3]


def behind(likelihood: Classes, belief: Belief, data: Rows, noise: Noise) -> Sites:
    """The sites that expectation propagation ended with, found again from its beliefs."""

    def improve(_: Array, sites: Sites) -> Sites:
        most = 0.98 / jnp.maximum(sites.precision * belief.variance, 0.98)
        return propagated(likelihood, belief, _shrunk(sites, belief, most), data, noise)

    start = at(likelihood, belief, data, noise)
    start = _shrunk(start, belief, 1 / (1 + start.precision * belief.variance))
    return lax.fori_loop(0, 30, improve, start)


def threshold_sums(
    likelihood: Classes, belief: Belief, data: Rows, noise: Noise, *, tilted: bool
) -> tuple[Array, Array]:
    """The thresholds' information and score, averaged over the belief or over it times the row."""

    def border(node: tuple[Array, Array]) -> tuple[Array, Array] | None:
        return likelihood._quadratic(node[0], data.y, data.weights * node[1], noise).border

    nodes = _tilted(likelihood, belief, data.y, noise)[:2] if tilted else _nodes(belief, NODES // 4)
    return jax.tree.map(lambda a: a.sum(axis=0), lax.map(border, nodes))


def next_thresholds(old: Array, information: Array, score: Array) -> Array:
    """A step of Fisher's scoring, short enough to keep them in order."""
    step = linalg.solve(information, linalg.jitter(jnp.diagonal(information)), score)
    closing = jnp.max(-jnp.diff(step) / jnp.diff(old), initial=0)
    return old + jnp.nan_to_num(step / jnp.maximum(1, 2 * closing))


def over(a: Array, b: Array) -> Array:
    """a / b, or 0 where b is: in the rows of weight 0."""
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


def _expanded(f: Array, precision: Array, score: Array, loss: Array) -> Sites:
    return Sites(precision, precision * f + score, loss - over(score**2, precision).sum(axis=1) / 2)


def _shrunk(sites: Sites, belief: Belief, factor: Array) -> Sites:
    score = sites.shift - sites.precision * belief.mean
    return _expanded(belief.mean, sites.precision * factor, score, sites.constant)


def _floored(precision: Array, score: Array | float, weights: Array | float) -> Array:
    """A site's target is score / precision away, and its square must not swamp the evidence."""
    least = jnp.finfo(precision.dtype).eps ** 0.65 * weights
    return jnp.maximum(precision, least + 1e-3 * over(jnp.square(score), jnp.asarray(weights)))


def _losses(likelihood: Likelihood, f: Array, data: Rows, noise: Noise) -> Array:
    by_row = jax.tree.map(lambda a: a[:, None], (f, data.y, data.weights))
    return rows.mask(
        jax.vmap(lambda f, y, w: likelihood._loss(f, y, w, noise)[0])(*by_row), data.weights
    )


def _nodes(belief: Belief, count: int) -> tuple[Array, Array]:
    mean, variance = belief
    points, shares = trees.cast(quadrature.standard(mean.shape[1], count), mean.dtype)
    return mean[None] + jnp.sqrt(variance)[None] * points[:, None], jnp.asarray(shares)


def _tilted(likelihood: Classes, belief: Belief, y: Array, noise: Noise) -> tuple[Array, ...]:
    """Nodes, their shares given each row's class, the classes' logs there, and the class's log."""
    points, shares = _nodes(belief, NODES)
    logs = jax.vmap(likelihood.log_probs, (0, None))(points, noise.thresholds)
    joint = jnp.sum(y[None] * logs, axis=2) + jnp.log(shares)[:, None]
    log_mass = special.logsumexp(joint, axis=0)
    return points, jnp.exp(joint - log_mass[None]), logs, log_mass
