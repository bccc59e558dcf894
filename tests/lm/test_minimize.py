"""The engine on problems that are no networks."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy

from jbrnn import Status, lm
from jbrnn.core import axes
from tests.parts import ConjugateGradient, Decay, Diagonal

TIMES, WEIGHTS = np.linspace(0, 4, 20), 1.0 + np.arange(20) % 2
VALUES = 3 * np.exp(-TIMES / 2) + np.random.default_rng(0).normal(0, 0.05, 20)
DECAY, START = Decay(lm.Rows(TIMES, VALUES, WEIGHTS)), jnp.array([1.0, 3.0])


class Plane(lm.Problem):
    def residuals(self, params, x, y):
        return x @ params - y


def by_scipy():
    def residuals(params):
        return WEIGHTS**0.5 * (params[0] * np.exp(-params[1] * TIMES) - VALUES)

    return scipy.optimize.least_squares(residuals, START, "3-point", xtol=1e-15, ftol=1e-15).x


@pytest.mark.parametrize(
    "method",
    [
        lm.Method(),
        lm.Method(lm.Dual(), lm.Marquardt()),
        lm.Method(ConjugateGradient(), Diagonal(), lm.Tolerance(gtol=1e-7)),
    ],
    ids=["default", "dual", "own"],
)
def test_a_curve_fit_is_scipys(method):
    found = lm.minimize(DECAY, START, method=method)
    np.testing.assert_allclose(found.params, by_scipy(), 1e-7)
    assert found.steps < 30


class Stepping(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_steps_lower_the_objective_on_the_way_to_the_same_point(self):
        state = lm.init(DECAY, START)
        for _ in range(3):
            state, info = self.variant(lm.step)(DECAY, state)
            assert info.objective < info.previous
        whole = lm.minimize(DECAY, START, steps=3)
        assert (state.status, whole.status) == (Status.RUNNING, Status.EPOCH_LIMIT)
        chex.assert_trees_all_close(state[:3], whole[:3])


@pytest.mark.parametrize("shape", [(12, 3), (3, 12)], ids=["primal", "dual"])
def test_the_derivatives_of_a_ridge_regression(shape):
    x, y = np.random.default_rng(0).normal(size=shape), np.arange(shape[0], dtype=float)

    def ours(x, y, precision):
        problem = Plane(lm.Rows(x, y, jnp.ones(len(y))), precision=precision)
        return lm.minimize(problem, jnp.zeros(shape[1])).params[0]

    def closed_form(x, y, precision):
        return jnp.linalg.solve(x.T @ x + precision * jnp.eye(shape[1]), x.T @ y)[0]

    found, expected = (jax.jit(jax.grad(f, (0, 1, 2)))(x, y, 0.7) for f in (ours, closed_form))
    chex.assert_trees_all_close(found, expected, atol=1e-7)


def test_rows_may_be_split_and_problems_mapped():
    def split(*rows):
        return lm.minimize(Decay(lm.Rows(*rows, axes.named("rows", 5))), START).params

    shards = (a.reshape(4, 5) for a in (TIMES, VALUES, WEIGHTS))
    np.testing.assert_allclose(jax.vmap(split, axis_name="rows")(*shards)[3], by_scipy(), 1e-7)
    starts = jnp.stack([START, START * np.nan])
    statuses = jax.vmap(lambda start: lm.minimize(DECAY, start).status)(starts)
    assert statuses.tolist() == [Status.CONVERGED, Status.NUMERICAL_FAILURE]


def test_mistakes():
    with pytest.raises(ValueError, match=r"params must have shape \(2,\)"):
        lm.minimize(DECAY, START[None])
    with pytest.raises(ValueError, match=r"precision must have shape \(\) or \(2,\)"):
        lm.minimize(DECAY.replace(precision=np.ones(3)), START)
    with pytest.raises(NotImplementedError, match="must define residuals"):
        lm.minimize(lm.Problem(DECAY.rows), START)
    with pytest.raises(ValueError, match="no derivative in method"):
        jax.grad(
            lambda mu: lm.minimize(DECAY, START, method=lm.Method(damping=lm.Nielsen(mu=mu))).mu
        )(1.0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_heavy_damping_is_not_taken_for_convergence(dtype):
    for values, weights in (VALUES, 1e-8 * WEIGHTS), (3 * np.exp(-TIMES / 2), WEIGHTS):
        rows = lm.Rows(*(a.astype(dtype) for a in (TIMES, values, weights)))
        found = lm.minimize(Decay(rows), [1, 1])
        assert (found.status, found.params.dtype) == (Status.CONVERGED, dtype)
        np.testing.assert_allclose(found.params, by_scipy() if values is VALUES else [3, 0.5], 1e-3)
