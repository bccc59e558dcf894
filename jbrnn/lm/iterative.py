"""The matrix-free form: conjugate gradients with a randomized Nystrom preconditioner.

A sketch S'S holds the leading directions of J'J. With D the diagonal that is added to J'J, and in
the units in which D is 1,

    H = I + M,   M = D^(-1/2) J'J D^(-1/2).

The sketch preconditions that system. It also gives gamma and log|H| for its own directions, and
Hutchinson's estimator with fixed probes gives the rest. All is exact once the sketch is as large as
J's rank. `scale` is D^(-1/2), of shape (1, m), and vectors are rows.
"""

import functools
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import numerics, trees
from jbrnn.core.trees import pytree, static
from jbrnn.linalg import conjugate_gradients
from jbrnn.lm.linearization import Inverse, RowSums
from jbrnn.lm.primal import PrimalCovariance
from jbrnn.lm.products import BATCH, Products

_TF32 = 1e-3  # The relative error of its products.
DRAWS = 32  # Of the posterior, for what lies outside the sketch.
_SKETCH_SEED, _PROBE_SEED, _DRAW_SEED = range(3)


def working_size(m: int, rank: int, probes: int) -> int:
    """Returns about how many numbers a step holds at once, besides its data and a chunk of rows."""
    return m * (6 * min(rank, m) + 8 * max(probes, DRAWS) + 20)


def row_sums(
    products: Products, *, rank: int, iterations: int, tolerance: Array | float, probes: int
) -> RowSums:
    """Returns the sums over the rows, with a sketch of this rank for J'J."""
    scores, loss, border = products.sums()
    m = scores.shape[1]
    params = products.params
    precision = jnp.asarray(products.problem.precision, params.dtype)
    precision = jnp.broadcast_to(precision, params.shape)[:m]
    diagonal = jnp.mean(products.random(BATCH) ** 2, axis=0)
    # The directions that matter are those that stand out from the prior, or else from the diagonal.
    scale = jnp.where(precision.min() > 0, precision, numerics.positive_or_one(diagonal)) ** -0.5
    curvature = SketchedCurvature(
        products=products,
        sketch=_nystrom_sketch(products, scale[None], rank),
        estimated_diagonal=diagonal,
        tolerance=tolerance,
        iterations=iterations,
        probes=probes,
    )
    return RowSums(loss, curvature, scores, border)


def _nystrom_sketch(products: Products, scale: Array, rank: int) -> Array:
    """Returns S, (rank, m), from the images of test vectors in these units."""
    m = scale.size
    limits = jnp.finfo(scale.dtype)
    if rank < m:
        tests = _signs(_SKETCH_SEED, rank, scale) / m**0.5
    else:
        tests = jnp.diag(jnp.ones_like(scale[0]))
    images = products.times(tests * scale) * scale
    rounding = _TF32 if products.mixed_precision else 4 * m**0.5 * limits.eps
    # Without a shift, the core would be singular wherever J'J is.
    shift = rounding * abs(images).max() + float(limits.tiny) ** 0.5
    images += shift * tests
    core = linalg.symmetrized(tests @ images.T)
    return linalg.inverse_factor(core, jnp.full_like(core[0], shift)) @ images / scale


class _Spectrum(NamedTuple):
    """M's leading eigenpairs, as the sketch has them. Those that it does not resolve are 0.

    Attributes:
        values, vectors: (rank,) and (rank, m).
        tail: About the largest of M's other eigenvalues.
    """

    values: Array
    vectors: Array
    tail: Array

    @property
    def ratios(self) -> Array:
        """The preconditioner's leading eigenvalues. It brings those of H down to 1 + tail."""
        return jnp.maximum((1 + self.values) / (1 + self.tail), 1)

    def power(self, exponent: float, vectors: Array) -> Array:
        """Returns a power of the preconditioner times these vectors."""
        coordinates = vectors @ self.vectors.T
        return vectors + (coordinates * (self.ratios**exponent - 1)[None]) @ self.vectors


@pytree
class SketchedCurvature:
    """J'J, held as products with it and as the `sketch` S, (rank, m)."""

    products: Products
    sketch: Array
    estimated_diagonal: Array
    tolerance: Array | float
    iterations: int = static()
    probes: int = static()

    def matvec(self, vector: Array) -> Array:
        return self.products.times(vector[None])[0]

    def diagonal(self) -> Array:
        return self.estimated_diagonal

    def solve(self, scores: Array, offsets: Array, precision: Array, damping: Array) -> Array:
        scale = (precision + damping)[None] ** -0.5
        rhs = (scores - offsets) * scale
        return self._solved(scale, self._spectrum(scale), rhs, self.tolerance).solutions * scale

    def preconditioner(self, precision: Array) -> Callable[[Array], Array]:
        """Returns products with about the inverse of J'J + diag(precision)."""
        scale = precision[None] ** -0.5
        spectrum = self._spectrum(scale)

        def precondition(vector: Array) -> Array:
            return (spectrum.power(-1, vector[None] * scale) * scale)[0] / (1 + spectrum.tail)

        return precondition

    def invert(self, precision: Array | None) -> Inverse:
        if precision is None:
            diagonal = self.estimated_diagonal
            rounding = jnp.finfo(diagonal.dtype).eps ** 0.5 * diagonal.mean()
            precision = jnp.full_like(diagonal, rounding)
        scale = precision[None] ** -0.5
        spectrum = self._spectrum(scale)
        signs = _signs(_PROBE_SEED, self.probes, self.sketch)
        probes = spectrum.power(0.5, signs)
        solved = self._solved(scale, spectrum, probes, self.tolerance / 3).with_radau_step()

        # (I + M)^-1 falls short of the sketch's own inverse by what the sketch has missed.
        leverages = spectrum.values / (1 + spectrum.values)
        by_sketch = probes - (probes @ spectrum.vectors.T * leverages[None]) @ spectrum.vectors
        missed = jnp.mean((by_sketch - solved.solutions) * spectrum.power(-0.5, signs), axis=0)
        effective = leverages @ spectrum.vectors**2 + missed
        log_det = jnp.sum(jnp.log(spectrum.ratios)) + len(precision) * solved.mean_log_eigenvalue()
        covariance = SampledCovariance(self._inverse_factor(scale, spectrum) * scale)
        return Inverse(covariance, effective, log_det)

    def _inverse_factor(self, scale: Array, spectrum: _Spectrum) -> Array:
        """Returns W with W'W near (I + M)^-1: exact along the sketch, and from draws given that."""
        basis = spectrum.vectors
        if len(basis) == scale.size:
            scaled = self.sketch * scale
            return linalg.inverse_factor(scaled.T @ scaled, jnp.ones_like(scale[0]))
        images = self._times(scale, basis)
        for_unresolved = jnp.where(spectrum.values > 0, jnp.finfo(scale.dtype).eps, 1)
        within = linalg.inverse_factor(linalg.symmetrized(basis @ images.T), for_unresolved)
        rhs = _signs(_DRAW_SEED, DRAWS, basis) + self.products.random(DRAWS) * scale
        rhs -= (rhs @ basis.T @ within.T @ within) @ images
        draws = self._solved(scale, spectrum, rhs, self.tolerance).solutions
        return jnp.vstack([within @ basis, draws / DRAWS**0.5])

    def _times(self, scale: Array, vectors: Array) -> Array:
        """Returns (I + M) times these vectors."""
        return vectors + self.products.times(vectors * scale) * scale

    def _spectrum(self, scale: Array) -> _Spectrum:
        scaled = self.sketch * scale
        values, rotation = linalg.eigenpairs(scaled @ scaled.T)
        rounding = 100 * jnp.finfo(values.dtype).eps * values[-1]
        is_resolved = values > rounding
        normalizers = jnp.where(is_resolved, values, jnp.inf) ** -0.5
        vectors = normalizers[:, None] * rotation.T @ scaled
        tail = jnp.maximum(values[0], rounding)
        return _Spectrum(jnp.where(is_resolved, values, 0), vectors, tail)

    def _solved(
        self, scale: Array, spectrum: _Spectrum, rhs: Array, tolerance: Array | float
    ) -> conjugate_gradients.Iterate:
        times = functools.partial(self._times, scale)
        precondition = functools.partial(spectrum.power, -1)
        return conjugate_gradients.solve(
            times, precondition, rhs, tolerance=tolerance, most=self.iterations
        )


class SampledCovariance(PrimalCovariance):
    """A covariance whose factor W has fewer rows than columns, so that W'W estimates H^-1."""

    form_name: ClassVar[str] = "iterative"

    def numbers_per_output(self, m: int) -> int:
        layer_width = math.isqrt(m)
        return 2 * self.inverse_factor.shape[-2] + 4 * BATCH * layer_width


def _signs(seed: int, count: int, like: Array) -> Array:
    """Returns the same random signs in every epoch, so that estimates move only as the fit does."""
    key = jax.random.fold_in(jax.random.key(2**20), seed)
    return trees.varying_like(jax.random.rademacher(key, (count, like.shape[1]), like.dtype), like)
