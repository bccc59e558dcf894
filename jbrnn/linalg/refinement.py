"""Preconditioned conjugate gradients for long columns, within iterative refinement.

The residual of a start is computed in full precision. Conjugate gradients then solve for the
correction, which may be in single precision and so move half the bytes. Unlike those of
`conjugate_gradients.py`, they ask nothing of the preconditioned matrix's spectrum.

Vectors have any shape (..., k), with one system in each of the k columns. A residual r is measured
by r' M^-1 r, for the preconditioner M.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jbrnn.core import numerics, trees
from jbrnn.linalg import lapack

Operator: TypeAlias = Callable[[Array], Array]

_MOST_ITERATIONS = 1000  # Of one refinement.
_MOST_REFINEMENTS = 4
_LANCZOS_STEPS = 64


class System(NamedTuple):
    """The products with a positive definite matrix, and with M^-1."""

    times: Operator
    precondition: Operator


class Solution(NamedTuple):
    """The solutions, and whether all of them have reached their tolerance."""

    values: Array
    has_converged: Array


class _Iterate(NamedTuple):
    solutions: Array
    residuals: Array
    directions: Array
    squares: Array
    steps: Array


def solve(
    system: System, rough: System, rough_dtype: DTypeLike, rhs: Array, start: Array, bounds: Array
) -> Solution:
    """Solves until each column's residual is within its bound, (k,).

    Args:
        rough, rough_dtype: The same system in the precision of the iterations.
    """
    # A residual can fall by about so much before rounding makes its recurrence meaningless.
    attainable = float(jnp.finfo(rough_dtype).eps) ** 1.5

    def refine(state: tuple[Solution, Array]) -> tuple[Solution, Array]:
        (values, _), count = state
        residuals = (rhs - system.times(values)).astype(rough_dtype)
        first = _first_iterate(rough, residuals)
        wanted = bounds.astype(rough_dtype)
        reachable = jnp.maximum(wanted, attainable * first.squares)

        def is_unsolved(now: _Iterate) -> Array:
            return jnp.any(now.squares > reachable) & (now.steps < _MOST_ITERATIONS)

        last = trees.loop(is_unsolved, lambda now: _next_iterate(rough, now)[0], first)
        has_converged = jnp.all(jnp.maximum(last.squares, reachable) <= wanted)
        return Solution(values + last.solutions.astype(values.dtype), has_converged), count + 1

    def goes_on(state: tuple[Solution, Array]) -> Array:
        return ~state[0].has_converged & (state[1] < _MOST_REFINEMENTS)

    first = Solution(start, jnp.zeros((), bool)), jnp.zeros((), jnp.int32)
    return trees.loop(goes_on, refine, first)[0]


def log_det_estimates(system: System, probes: Array) -> Array:
    """Returns an estimate of log|M^-1 C| from each probe, whose covariance must be M.

    This is stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017). The coefficients of
    conjugate gradients give Lanczos's tridiagonal matrix.
    """
    first = _first_iterate(system, probes)
    rounding = jnp.finfo(probes.dtype).eps * first.squares

    def step(now: _Iterate, _: None) -> tuple[_Iterate, tuple[Array, Array]]:
        following, lengths = _next_iterate(system, now)
        ratios = numerics.safe_divide(following.squares, now.squares)
        return following, (jnp.where(now.squares > rounding, lengths, 0), ratios)

    first = trees.varying_like(first, first)
    _, (lengths, ratios) = jax.lax.scan(step, first, length=_LANCZOS_STEPS)
    return first.squares * jax.lax.map(lambda each: _quadrature(*each), (lengths.T, ratios.T))


def inner_products(first: Array, second: Array) -> Array:
    """Returns those of each column, (k,)."""
    return jnp.sum((first * second).reshape(-1, first.shape[-1]), axis=0)


def _first_iterate(system: System, residuals: Array) -> _Iterate:
    descent = system.precondition(residuals)
    squares = inner_products(residuals, descent)
    return _Iterate(jnp.zeros_like(descent), residuals, descent, squares, jnp.zeros((), jnp.int32))


def _next_iterate(system: System, now: _Iterate) -> tuple[_Iterate, Array]:
    """Returns the next iterate, and the length of each column's step to it."""

    def by_column(factors: Array) -> Array:
        return jnp.expand_dims(factors, tuple(range(now.residuals.ndim - 1)))

    images = system.times(now.directions)
    lengths = numerics.safe_divide(now.squares, inner_products(now.directions, images))
    residuals = now.residuals - by_column(lengths) * images
    descent = system.precondition(residuals)
    squares = inner_products(residuals, descent)
    directions = descent + by_column(numerics.safe_divide(squares, now.squares)) * now.directions
    solutions = now.solutions + by_column(lengths) * now.directions
    return _Iterate(solutions, residuals, directions, squares, now.steps + 1), lengths


def _quadrature(lengths: Array, ratios: Array) -> Array:
    """Returns e1' log(T) e1 for Lanczos's T. Steps of length 0 are past the last one."""
    reciprocals = numerics.safe_divide(1, lengths)
    from_before = jnp.pad(ratios * reciprocals, (1, 0))[:-1]
    diagonal = jnp.where(lengths > 0, reciprocals + from_before, 1)
    off_diagonal = jnp.where(lengths[1:] > 0, (jnp.sqrt(ratios) * reciprocals)[:-1], 0)
    upper = jnp.diag(off_diagonal, 1)
    values, vectors = lapack.eigenpairs(jnp.diag(diagonal) + upper + upper.T)
    return vectors[0] ** 2 @ jnp.log(jnp.maximum(values, jnp.finfo(values.dtype).eps))
