"""A pedigree's operators against the tabular method's matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbrnn import genetics
from jbrnn.genetics import single_step


def tangled(size=150, seed=0):
    """Overlapping generations with selfing and single parents, in a shuffled order."""
    rng = np.random.default_rng(seed)
    trios = [(i + 1, *(rng.integers(max(0, i - 25), i + 1, 2) * (i > 5))) for i in range(size)]
    trios = [(a, s * (a % 11 > 0), s if a % 13 == 0 else d) for a, s, d in trios]
    return tuple(zip(*(trios[i] for i in rng.permutation(size)), strict=True))


@jax.jit
def all_of(related):
    identity = jnp.eye(related.size)
    rows, columns, values = related.inverse_entries(float)
    half = jnp.zeros_like(identity).at[rows, columns].add(values)
    draws = related.draws(jax.random.key(0), 20_000, float)
    products = related.times(identity), related.inverse_times(identity), half + half.T
    diagonals = related.variances(float), related.inverse_diagonal(float)
    return products, diagonals, related.log_det(), draws @ draws.T / 20_000


def assert_is(related, matrix):
    (product, *inverses), diagonals, log_det, sampled = all_of(related)
    inverse = np.linalg.inv(matrix)
    np.testing.assert_allclose(product, matrix, atol=1e-9)
    np.testing.assert_allclose(inverses, [inverse] * 2, atol=1e-7)
    np.testing.assert_allclose(diagonals, [np.diagonal(matrix), np.diagonal(inverse)], atol=1e-7)
    assert log_det == pytest.approx(np.linalg.slogdet(matrix)[1])
    np.testing.assert_allclose(sampled, matrix, atol=0.08)


def test_the_operator_is_the_matrix_of_an_inbred_pedigree():
    names, matrix = genetics.pedigree(*tangled())
    same_names, related = genetics.relationships(*tangled())
    assert names == same_names
    assert related.inbreeding.max() > 0.5
    assert_is(related, matrix)


def test_the_single_step_operator_is_h_with_g_on_the_pedigrees_base():
    _, matrix = genetics.pedigree(*tangled())
    _, related = genetics.relationships(*tangled())
    have = np.arange(3, 150, 4)
    markers = np.random.default_rng(0).normal(size=(len(have), 20))  # So G is singular.
    markers -= markers.mean(axis=0)
    genomic = markers @ markers.T

    among = matrix[np.ix_(have, have)]
    moments = [[np.diagonal(genomic).mean(), 1], [genomic.mean(), 1]]
    scale, shift = np.linalg.solve(moments, [np.diagonal(among).mean(), among.mean()])
    blended = 0.95 * (scale * genomic + shift) + 0.05 * among
    shares = matrix[:, have] @ np.linalg.inv(among)
    expected = matrix + shares @ (blended - among) @ shares.T
    assert_is(single_step.with_genotypes(related, have, jnp.asarray(genomic)), expected)


def test_full_sibs_mated_for_generations_follow_wrights_recurrence():
    animals = np.arange(1, 41)
    sires = np.where(animals > 2, (animals - 3) // 2 * 2 + 1, 0)
    _, related = genetics.relationships(animals, sires, sires + (sires > 0))
    expected = [0, 0]
    while len(expected) < 20:
        expected.append((1 + 2 * expected[-1] + expected[-2]) / 4)
    np.testing.assert_allclose(related.inbreeding[::2], expected)
