"""`condition` with a capacity, as a `scan`'s carry, against adding all rows at once."""

import jax
import numpy as np
import pytest
from jax import lax

import jbrnn
from jbrnn import kernels
from tests.cases import NEW, sample
from tests.markov import Markov

KEY = jax.random.key(0)
X, Y = sample(rows=24)
TWO = np.c_[Y, Y + X[:, 2]]
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("columns", "y", "settings"),
    [
        (3, Y, {"kernel": kernels.Matern52()}),
        (3, Y, {"neurons": 5}),
        pytest.param(3, TWO, {"kernel": kernels.Linear()}, marks=SLOW),
        pytest.param(
            3, TWO, {"kernel": kernels.Matern52(), "neurons": 9, "members": 2}, marks=SLOW
        ),
        pytest.param(3, Y, {"kernel": kernels.Matern52(), "inducing": 9}, marks=SLOW),
        pytest.param(1, Y, {"kernel": kernels.Laplace(), "form": Markov()}, marks=SLOW),
    ],
)
def test_rows_one_by_one_give_the_posterior_of_all_at_once(columns, y, settings):
    x = X[:, :columns]
    model = jbrnn.fit(KEY, x[:20], y[:20], **settings)

    def add(model, row):
        return jbrnn.condition(model, *row), None

    roomy = jbrnn.condition(model, capacity=6)
    stepped, _ = lax.scan(add, roomy, (x[20:, None], y[20:, None]))
    actual, expected = (
        jbrnn.predictive(each, NEW[:4, :columns], noise=False)
        for each in (stepped, jbrnn.condition(model, x[20:], y[20:]))
    )
    np.testing.assert_allclose(actual.mean, expected.mean, 1e-6, 1e-8)
    np.testing.assert_allclose(actual.std, expected.std, 1e-6, 1e-8)
    assert "inducing" in settings or np.all(stepped.room == 2)


def test_draws_of_weights_follow_rows_that_were_added_in_turn():
    model = jbrnn.condition(jbrnn.fit(KEY, X[:20], Y[:20], neurons=5), capacity=6)
    for row in (20, 21, 22):
        model = jbrnn.condition(model, X[20:21] + row / 200, Y[row : row + 1])
    draws = jbrnn.draw(KEY, model, X[20:21] + 0.1, count=2000)
    expected = jbrnn.predictive(model, X[20:21] + 0.1, noise=False).std
    np.testing.assert_allclose(draws.std(axis=0), expected, 0.08)


def test_too_many_rows_raise_on_the_host_and_are_a_status_under_a_transform():
    model = jbrnn.condition(jbrnn.fit(KEY, X[:20], Y[:20], kernel=kernels.Matern52()), capacity=6)
    model = jbrnn.condition(model, X[20:], Y[20:])
    with pytest.raises(ValueError, match="room for 2 more rows, not for 4"):
        jbrnn.condition(model, X[20:], Y[20:])
    with pytest.raises(ValueError, match="cannot be lowered"):
        jbrnn.condition(model, capacity=5)
    with pytest.raises(ValueError, match="x and y, or a capacity alone"):
        jbrnn.condition(model, X[20:])
    over = jax.jit(jbrnn.condition)(model, X[20:], Y[20:])
    assert over.status == jbrnn.Status.OVER_CAPACITY
    assert np.isnan(jbrnn.predictive(over, NEW[:4, :3], noise=False).mean).all()
    assert jbrnn.condition(model, capacity=9).room == 5


def test_a_row_of_weight_zero_may_hold_anything():
    model = jbrnn.condition(jbrnn.fit(KEY, X[:20], Y[:20], kernel=kernels.Matern52()), capacity=6)
    same = jbrnn.condition(model, np.nan * X[20:], Y[20:], weights=np.zeros(4))
    np.testing.assert_allclose(jbrnn.predict(same, X), jbrnn.predict(model, X), 1e-9)
