import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbrnn import linalg
from jbrnn.linalg import cholesky
from jbrnn.runtime import device


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("size", [1, 33, 300])
def test_the_inverse_is_numpys_by_either_route(monkeypatch, size, on_cpu):
    monkeypatch.setattr(device, "on_cpu", lambda: on_cpu)
    generator = np.random.default_rng(size)
    a, diagonal = generator.normal(size=(size, size)), generator.uniform(1, 2, size)
    found = jax.jit(lambda *args: linalg.invert(*args))(a @ a.T, diagonal, np.zeros(size))
    whole = a @ a.T + np.diag(diagonal)
    np.testing.assert_allclose(
        found.inverse_factor.T @ found.inverse_factor, np.linalg.inv(whole), atol=1e-11
    )
    np.testing.assert_allclose(
        found.leverages, np.diag(np.linalg.solve(whole, a @ a.T)), atol=1e-11
    )
    np.testing.assert_allclose(found.log_det, np.linalg.slogdet(whole / diagonal)[1])


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize(("shape", "dtype"), [((40,), "f8"), ((40, 3), "f8"), ((40, 1), "f4")])
def test_a_solution_is_numpys_by_either_route(monkeypatch, shape, dtype, on_cpu):
    monkeypatch.setattr(device, "on_cpu", lambda: on_cpu)
    generator = np.random.default_rng(0)
    a, sides = generator.normal(size=(40, 80)), 1e9 * generator.normal(size=shape)
    given = (np.asarray(each, dtype) for each in (a @ a.T, np.ones(40), sides))
    expected = np.linalg.solve(a @ a.T + np.eye(40), sides)
    found = jax.jit(lambda *args: linalg.solve(*args))(*given)
    np.testing.assert_allclose(found, expected, atol=1e10 * np.finfo(dtype).eps)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_an_indefinite_matrix_gives_nan(monkeypatch, on_cpu):
    monkeypatch.setattr(device, "on_cpu", lambda: on_cpu)
    matrix, ones = jnp.array([[1.0, 5], [5, 1]]), jnp.ones(2)
    assert np.isnan(linalg.solve(matrix, ones, ones)).all()
    assert np.isnan(linalg.invert(matrix, ones, 0 * ones).log_det)


def test_float32_gets_more_jitter_until_it_factorizes():
    matrix, zeros = jnp.array([[1, 1.00001], [1.00001, 1]], jnp.float32), jnp.zeros(2, jnp.float32)
    assert np.isfinite(linalg.invert(matrix, zeros, zeros + 1e-6).inverse_factor).all()
    assert np.isnan(linalg.invert(matrix, zeros, zeros + 1e-12).log_det)


@pytest.mark.parametrize("n", [7, 760])
def test_the_whole_inverse_is_numpys_in_one_piece_and_by_panels(n):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n, 5))
    diagonal = rng.uniform(1, 2, n)
    total = rows @ rows.T + np.diag(diagonal)
    results = jax.jit(cholesky.whole_inverse)(rows @ rows.T, diagonal, rows[:, :2])
    solved = np.linalg.solve(total, rows[:, :2])
    squares = np.sum(solved * rows[:, :2], axis=0)
    expected = squares, np.linalg.slogdet(total)[1], solved, np.linalg.inv(total)
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-9, 1e-12)
