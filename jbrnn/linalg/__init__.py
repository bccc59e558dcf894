"""Linear algebra that knows no model: Cholesky factors, Jacobians and conjugate gradients."""

from jbrnn.linalg.batches import cholesky_each, diagonal_matrices, solve_each
from jbrnn.linalg.cholesky import (
    CholeskyInverse,
    enough_jitter,
    inverse_factor,
    invert,
    jitter,
    jitter_beside_identity,
    quadratic_form,
    quadratic_forms,
    semidefinite_cholesky,
    solve,
)
from jbrnn.linalg.lapack import eigenpairs
from jbrnn.linalg.panels import folded_gram, symmetrized, triangle_times, wide_gram

__all__ = [
    "CholeskyInverse",
    "cholesky_each",
    "diagonal_matrices",
    "eigenpairs",
    "enough_jitter",
    "folded_gram",
    "inverse_factor",
    "invert",
    "jitter",
    "jitter_beside_identity",
    "quadratic_form",
    "quadratic_forms",
    "semidefinite_cholesky",
    "solve",
    "solve_each",
    "symmetrized",
    "triangle_times",
    "wide_gram",
]
