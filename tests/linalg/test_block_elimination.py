"""Block elimination against dense algebra, on random patterns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbrnn.linalg import block_elimination, bordered, elimination_order, refinement
from jbrnn.linalg.block_elimination import Elimination
from jbrnn.linalg.bordered import Bordered, Parts
from jbrnn.linalg.elimination_order import Budget, Tradeoff
from jbrnn.linalg.sparsity import Pattern

NONE = np.zeros(0, int)


def random_matrix(seed, nodes, pairs, b):
    """Returns pairs of nodes with their blocks M, and the dense M + M'."""
    rng = np.random.default_rng(seed)
    first = np.r_[rng.integers(nodes, size=pairs), np.arange(nodes)]
    second = np.r_[(nodes * rng.random(pairs) ** 3).astype(int), np.arange(nodes)]  # Some hubs.
    blocks = rng.normal(size=(len(first), b, b))
    degrees = np.bincount(np.r_[first, second])
    blocks[pairs:] += (2 * b * degrees)[:, None, None] * np.eye(b)
    dense = np.zeros((nodes, b, nodes, b))
    np.add.at(dense, (first, slice(None), second), blocks)
    dense = dense.reshape(nodes * b, -1)
    return first.astype("i4"), second.astype("i4"), blocks, dense + dense.T


@jax.jit
def eliminated(pattern, first, second, blocks, rhs):
    places = pattern.places(first, second)
    elimination = Elimination.of(pattern, block_elimination.assembled(pattern, places, blocks))
    inverse = block_elimination.selected(elimination.selected_inverse(), places)
    return elimination.log_det, elimination.solve(rhs), inverse


@pytest.mark.parametrize(
    ("nodes", "pairs", "b"), [(700, 1100, 1), (500, 800, 3), (300, 0, 1), (40, 90, 2)]
)
def test_it_gives_the_determinant_the_solution_and_the_inverses_blocks(nodes, pairs, b):
    first, second, blocks, dense = random_matrix(nodes, nodes, pairs, b)
    kept = np.arange(nodes - 5, nodes)
    order = elimination_order.find(nodes, first, second, kept, Budget(nodes, 10**7))
    pattern = Pattern.of(order)
    assert (pattern.steps > 1) == (pairs > 500)
    assert order.ranks[kept].min() >= pattern.pivots

    rhs = np.random.default_rng(1).normal(size=(nodes, b, 2))
    log_det, solution, inverse = eliminated(pattern, first, second, blocks, rhs)
    exact = np.linalg.inv(dense)
    assert log_det == pytest.approx(np.linalg.slogdet(dense)[1])
    np.testing.assert_allclose(solution.reshape(-1, 2), exact @ rhs.reshape(-1, 2), atol=1e-12)
    np.testing.assert_allclose(
        inverse, exact.reshape(nodes, b, nodes, b)[first, :, second], atol=1e-12
    )


def test_a_tree_has_no_fill_and_a_dense_matrix_is_over_its_budget():
    children = np.arange(1, 3000)
    order = elimination_order.find(3000, children, (children - 1) // 3, NONE, Budget(200, 10**6))
    assert len(order.rows) == order.pivots > 2800
    first, second = np.triu_indices(400, 1)
    assert elimination_order.find(400, first, second, NONE, Budget(399, 10**9)) is None


def test_refinement_in_single_precision_reaches_double_and_lanczos_the_determinant():
    columns = np.random.default_rng(1).normal(size=(300, 200))
    dense = columns.T @ columns
    diagonal = np.diagonal(dense)[:, None]

    def system(dtype):
        matrix, scale = jnp.asarray(dense, dtype), jnp.asarray(diagonal, dtype)
        return refinement.System(matrix.__matmul__, lambda values: values / scale)

    rhs = jnp.asarray(np.sqrt(diagonal) * np.random.default_rng(0).choice([-1, 1], (200, 64)))
    solution = refinement.solve(
        system(float), system("f4"), jnp.float32, rhs, 0 * rhs, jnp.full(64, 1e-22)
    )
    assert solution.has_converged
    np.testing.assert_allclose(solution.values, np.linalg.solve(dense, rhs), atol=1e-11)
    estimates = refinement.log_det_estimates(system(float), rhs)
    exact = np.linalg.slogdet(dense)[1] - np.log(diagonal).sum()
    assert abs(estimates.mean() - exact) < 3 * estimates.std() / 8 < abs(exact) / 5


def test_jitter_grows_until_a_bordered_matrix_is_definite():
    first, second, blocks, dense = random_matrix(0, 30, 40, 2)
    order = elimination_order.find(30, first, second, NONE, Budget(30, 10**6), Tradeoff(0, 0.3))
    pattern = jax.device_put(Pattern.of(order))
    coupling = np.random.default_rng(0).normal(size=(60, 1))
    corner = coupling.T @ np.linalg.solve(dense, coupling) - 0.02
    jitter = Parts(np.zeros((30, 2, 1)), np.full((1, 1), 1e-3))

    def log_det(corner):
        held = block_elimination.assembled(pattern, pattern.places(first, second), blocks)
        matrix = Bordered(held, Parts(coupling.reshape(30, 2, 1), corner))
        factorization, multiple = bordered.with_enough_jitter(pattern, matrix, jitter)
        return factorization.log_det, multiple

    (value, multiple), gradient = jax.jit(jax.value_and_grad(log_det, has_aux=True))(corner)
    assert multiple == 64
    assert value == pytest.approx(np.linalg.slogdet(dense)[1] + np.log(0.044))
    assert gradient[0, 0] == pytest.approx(1 / 0.044)
