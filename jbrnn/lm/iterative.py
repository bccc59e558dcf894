"""The matrix-free form: conjugate gradients, and estimates of what a factorization would give.

A Nystrom sketch S'S holds J'J's leading directions. In the units in which the added diagonal is 1,
H is I + M, and the sketch preconditions it. It also gives gamma and log|H| for those directions,
and fixed random probes estimate the rest. All is exact once the sketch is as large as J's rank.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import linalg, trees
from jbrnn.core.trees import pytree, static
from jbrnn.lm.linearization import Inverse
from jbrnn.lm.primal import PrimalCovariance
from jbrnn.lm.products import BATCH, Products

_TF32 = 1e-3  # The relative error of its products.
DRAWS = 32  # Of the posterior, for what lies outside the sketch.


def working_size(m: int, rank: int, probes: int) -> int:
    """About how many numbers a step holds at once, besides its data and a chunk of rows."""
    return m * (6 * min(rank, m) + 8 * max(probes, DRAWS) + 20)


def linearize(products: Products, rank: int, **settings: Any) -> dict[str, Any]:
    """The fields of a `Linearization` that come from the rows."""
    (scores, loss, border), problem, params = products.sums(), products.problem, products.params
    m, limits = scores.shape[1], jnp.finfo(params.dtype)
    squares = jnp.mean(products.random(BATCH) ** 2, axis=0)
    precision = jnp.broadcast_to(jnp.asarray(problem.precision, params.dtype), params.shape)[:m]
    # The directions that matter are those that stand out from the prior, or else from the diagonal.
    unit = jnp.where(precision.min() > 0, precision, jnp.where(squares > 0, squares, 1)) ** -0.5
    tests = _signs(0, min(rank, m), scores) / m**0.5 if rank < m else jnp.diag(unit**0)
    images = products.times(tests * unit[None]) * unit[None]
    rounding = _TF32 if products.mixed else 4 * m**0.5 * limits.eps
    shift = rounding * abs(images).max() + float(limits.tiny) ** 0.5
    images += shift * tests  # Or the core would be singular wherever J'J is.
    core = linalg.unfolded(tests @ images.T)
    root = linalg.inverse_root(core, shift + 0 * core[0])
    sketch = root @ images / unit[None]
    curvature = Curvature(products=products, sketch=sketch, squares=squares, **settings)
    return {"loss": loss, "_curvature": curvature, "_scores": scores, "_border": border}


class Sketched(NamedTuple):
    """M's leading eigenpairs, as the sketch has them. Those that it does not resolve are 0."""

    values: Array  # (rank,)
    vectors: Array  # (rank, m)
    level: Array  # About the largest of M's other eigenvalues.

    def power(self, exponent: float, rows: Array) -> Array:
        """A power of the preconditioner, which brings the leading values down to `level`."""
        ratios = jnp.maximum((1 + self.values) / (1 + self.level), 1)
        return rows + (rows @ self.vectors.T * (ratios**exponent - 1)[None]) @ self.vectors


class Solved(NamedTuple):
    """Conjugate gradients, for k right sides at once."""

    solutions: Array  # (k, m), like the next two.
    residuals: Array
    directions: Array
    squares: Array  # The residuals' in the preconditioner's norm, (k,).
    counts: Array  # Of each side's iterations, (k,).
    lengths: Array  # Of each iteration's step, (k, most + 1), or 0 once that side is solved.
    ratios: Array  # Of each iteration's squares to those before.
    longest: Array  # The next step's length if the matrix had an eigenvalue of 1, (k,).

    def by_radau(self) -> "Solved":
        """With that step. Cut short, plain iterations overstate gamma by far more than it lacks."""
        return self._replace(
            solutions=self.solutions + self.longest[:, None] * self.directions,
            lengths=self.lengths.at[np.arange(len(self.counts)), self.counts].set(self.longest),
        )


@pytree
class Curvature:
    products: Products
    sketch: Array  # (rank, m)
    squares: Array  # An estimate of the diagonal.
    tolerance: Array | float
    iterations: int = static()
    probes: int = static()

    def matvec(self, vector: Array) -> Array:
        return self.products.times(vector[None])[0]

    def diagonal(self) -> Array:
        return self.squares

    def solve(self, scores: Array, offsets: Array, precision: Array, damping: Array) -> Array:
        unit = (precision + damping)[None] ** -0.5
        sides = (scores - offsets) * unit
        return self._solved(unit, self._sketched(unit), sides, self.tolerance).solutions * unit

    def preconditioner(self, precision: Array) -> Callable[[Array], Array]:
        sketched = self._sketched(unit := precision[None] ** -0.5)
        return lambda vector: (
            (sketched.power(-1, vector[None] * unit) * unit)[0] / (1 + sketched.level)
        )

    def invert(self, precision: Array | None) -> Inverse:
        if precision is None:
            least = jnp.finfo(self.squares.dtype).eps ** 0.5 * self.squares.mean()
            precision = jnp.full_like(self.squares, least)
        values, vectors, _ = sketched = self._sketched(unit := precision[None] ** -0.5)
        signs = _signs(1, self.probes, self.sketch)
        sides = sketched.power(0.5, signs)
        found = self._solved(unit, sketched, sides, self.tolerance / 3).by_radau()
        shares = values / (1 + values)
        # (I + M)^-1 falls short of the sketch's own by what the sketch has missed.
        missed = sides - (sides @ vectors.T * shares[None]) @ vectors - found.solutions
        effective = shares @ vectors**2 + jnp.mean(missed * sketched.power(-0.5, signs), axis=0)
        log_det = jnp.sum(jnp.log(jnp.maximum((1 + values) / (1 + sketched.level), 1)))
        log_det += len(precision) * jax.vmap(_mean_log)(found.lengths, found.ratios).mean()
        return Inverse(SampledCovariance(self._root(unit, sketched) * unit), effective, log_det)

    def _root(self, unit: Array, sketched: Sketched) -> Array:
        """Of (I + M)^-1: exact within the sketch's directions, and from draws given those."""
        basis, m = sketched.vectors, unit.size
        if len(basis) == m:
            whitened = self.sketch * unit
            return linalg.inverse_root(whitened.T @ whitened, jnp.ones_like(unit[0]))
        images = self._times(unit, basis)
        unused = jnp.where(sketched.values > 0, jnp.finfo(unit.dtype).eps, 1)
        half = linalg.inverse_root(linalg.unfolded(basis @ images.T), unused)
        sides = _signs(2, DRAWS, basis) + self.products.random(DRAWS) * unit
        sides -= (sides @ basis.T @ half.T @ half) @ images
        draws = self._solved(unit, sketched, sides, self.tolerance).solutions
        return jnp.vstack([half @ basis, draws / DRAWS**0.5])

    def _times(self, unit: Array, rows: Array) -> Array:
        return rows + self.products.times(rows * unit) * unit

    def _sketched(self, unit: Array) -> Sketched:
        whitened = self.sketch * unit
        values, mixing = linalg.eigenpairs(whitened @ whitened.T)
        least = 100 * jnp.finfo(values.dtype).eps * values[-1]
        norms = jnp.where(values > least, values, jnp.inf) ** -0.5
        vectors, level = norms[:, None] * mixing.T @ whitened, jnp.maximum(values[0], least)
        return Sketched(jnp.where(values > least, values, 0), vectors, level)

    def _solved(self, unit: Array, sketched: Sketched, sides: Array, tolerance: Any) -> Solved:
        """(I + M)^-1 times each row. No eigenvalue of the preconditioned matrix is under 1."""

        def is_open(now: Solved) -> Array:
            """Its error in the matrix's norm is at most `longest` times `squares`."""
            size = jnp.minimum(jnp.sum(now.solutions * sides, axis=1), squares)
            return (now.longest * now.squares > tolerance**2 * size) & (
                now.counts < self.iterations
            )

        def iterate(now: Solved) -> Solved:
            images, index = self._times(unit, now.directions), now.counts.max()
            length = now.squares / jnp.sum(now.directions * images, axis=1)
            residuals = now.residuals - length[:, None] * images
            descent = sketched.power(-1, residuals)
            ratio = (squares := jnp.sum(residuals * descent, axis=1)) / now.squares
            spare = jnp.maximum(now.longest - length, jnp.finfo(length.dtype).eps * length)
            moved = Solved(
                now.solutions + length[:, None] * now.directions,
                residuals,
                descent + ratio[:, None] * now.directions,
                squares,
                now.counts + 1,
                now.lengths.at[:, index].set(length),
                now.ratios.at[:, index].set(ratio),
                spare / (spare + ratio),
            )
            return jax.vmap(trees.where)(is_open(now), moved, now)

        squares = jnp.sum(sides * (descent := sketched.power(-1, sides)), axis=1)
        log = jnp.zeros((len(sides), self.iterations + 1), sides.dtype)
        counts, ones = jnp.zeros(len(sides), jnp.int32), jnp.ones_like(squares)
        first = Solved(0 * descent, sides, descent, squares, counts, log, log, ones)
        return trees.loop(lambda now: is_open(now).any(), iterate, first)


class SampledCovariance(PrimalCovariance):
    """Its root has fewer rows than columns, so that root' root is an estimate of H^-1."""

    _name: ClassVar[str] = "iterative"

    def _row_width(self, m: int) -> int:
        """A layer has about the root of m neurons."""
        return 2 * self.root.shape[-2] + 4 * BATCH * math.isqrt(m)


def _mean_log(lengths: Array, ratios: Array) -> Array:
    """Lanczos quadrature for the log eigenvalues, from one side's conjugate gradients."""
    inverse = jnp.where(lengths > 0, 1 / jnp.where(lengths > 0, lengths, 1), 0)
    diagonal = jnp.where(lengths > 0, inverse + jnp.pad(ratios * inverse, (1, 0))[:-1], 1)
    beside = jnp.diag(jnp.where(lengths[1:] > 0, (jnp.sqrt(abs(ratios)) * inverse)[:-1], 0), 1)
    values, vectors = linalg.eigenpairs(jnp.diag(diagonal) + beside + beside.T)
    return vectors[0] ** 2 @ jnp.log(jnp.maximum(values, 1))


def _signs(seed: int, count: int, like: Array) -> Array:
    """The same in every epoch, so that an estimate changes only as the fit does."""
    key = jax.random.fold_in(jax.random.key(2**20), seed)
    return trees.varying_like(jax.random.rademacher(key, (count, like.shape[1]), like.dtype), like)
