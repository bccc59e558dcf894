"""Preconditioned conjugate gradients for A x = b, and Lanczos quadrature from their coefficients.

No eigenvalue of the preconditioned A may be under 1. Gauss-Radau quadrature with a node at 1 then
bounds the error in A's norm, which gives the stopping rule.

    k   The number of right-hand sides, which are the rows of a (k, m) array.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import numerics, trees
from jbrnn.linalg import lapack


class Iterate(NamedTuple):
    """The state of conjugate gradients, for k right-hand sides at once.

    Attributes:
        solutions, residuals, directions: (k, m).
        squares: The residuals' squares in the preconditioner's norm, (k,).
        counts: Each side's number of iterations, (k,).
        lengths: Each iteration's step length, (k, most + 1), or 0 once that side is solved.
        ratios: Each iteration's `squares` over those before, like `lengths`.
        radau_length: The next step's length if the matrix had an eigenvalue of 1, (k,).
    """

    solutions: Array
    residuals: Array
    directions: Array
    squares: Array
    counts: Array
    lengths: Array
    ratios: Array
    radau_length: Array

    def with_radau_step(self) -> "Iterate":
        """Takes that step. Cut short, plain iterations err by far more on the other side."""
        sides = np.arange(len(self.counts))
        return self._replace(
            solutions=self.solutions + self.radau_length[:, None] * self.directions,
            lengths=self.lengths.at[sides, self.counts].set(self.radau_length),
        )

    def mean_log_eigenvalue(self) -> Array:
        """Estimates that of the preconditioned matrix, if the sides were random signs."""
        return jax.vmap(_lanczos_quadrature)(self.lengths, self.ratios).mean()


def solve(
    times: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    rhs: Array,
    *,
    tolerance: Array | float,
    most: int,
) -> Iterate:
    """Solves for each row of `rhs`, (k, m), to a relative error or for `most` iterations."""
    preconditioned = precondition(rhs)
    first_squares = jnp.sum(rhs * preconditioned, axis=1)

    def is_unsolved(now: Iterate) -> Array:
        error_bound = now.radau_length * now.squares
        size = jnp.minimum(jnp.sum(now.solutions * rhs, axis=1), first_squares)
        return (error_bound > tolerance**2 * size) & (now.counts < most)

    def iterate(now: Iterate) -> Iterate:
        images = times(now.directions)
        length = now.squares / jnp.sum(now.directions * images, axis=1)
        residuals = now.residuals - length[:, None] * images
        descent = precondition(residuals)
        squares = jnp.sum(residuals * descent, axis=1)
        ratio = squares / now.squares
        gap = jnp.maximum(now.radau_length - length, jnp.finfo(length.dtype).eps * length)
        index = now.counts.max()
        advanced = Iterate(
            solutions=now.solutions + length[:, None] * now.directions,
            residuals=residuals,
            directions=descent + ratio[:, None] * now.directions,
            squares=squares,
            counts=now.counts + 1,
            lengths=now.lengths.at[:, index].set(length),
            ratios=now.ratios.at[:, index].set(ratio),
            radau_length=gap / (gap + ratio),
        )
        return jax.vmap(trees.where)(is_unsolved(now), advanced, now)

    no_coefficients = jnp.zeros((len(rhs), most + 1), rhs.dtype)
    first = Iterate(
        solutions=jnp.zeros_like(preconditioned),
        residuals=rhs,
        directions=preconditioned,
        squares=first_squares,
        counts=jnp.zeros(len(rhs), jnp.int32),
        lengths=no_coefficients,
        ratios=no_coefficients,
        radau_length=jnp.ones_like(first_squares),
    )
    return trees.loop(lambda now: is_unsolved(now).any(), iterate, first)


def _lanczos_quadrature(lengths: Array, ratios: Array) -> Array:
    """Returns e1' log(T) e1 for Lanczos's tridiagonal T, which one side's coefficients give."""
    reciprocals = numerics.safe_divide(1, lengths)
    from_before = jnp.pad(ratios * reciprocals, (1, 0))[:-1]
    diagonal = jnp.where(lengths > 0, reciprocals + from_before, 1)
    off_diagonal = jnp.where(lengths[1:] > 0, (jnp.sqrt(abs(ratios)) * reciprocals)[:-1], 0)
    upper = jnp.diag(off_diagonal, 1)
    values, vectors = lapack.eigenpairs(jnp.diag(diagonal) + upper + upper.T)
    return vectors[0] ** 2 @ jnp.log(jnp.maximum(values, 1))
