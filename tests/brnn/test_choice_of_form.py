"""Neither a size nor the type of an array changes a mixed model. The sizes are scaled down."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbrnn
from jbrnn import Status, kernels
from jbrnn.brnn import plan
from jbrnn.likelihoods import StudentT
from tests.cases import NEW, X, Y, rmse, truth

KEY, GROUPS, RECORDS = jax.random.key(0), 100, 3
GROUP = np.arange(GROUPS * RECORDS) % GROUPS
CODES, FACTOR = GROUP[:, None] * 1.0, kernels.Factor(column=0)


@pytest.fixture(autouse=True)
def _exact_up_to_80_rows(monkeypatch):
    monkeypatch.setattr(plan, "_UNIT", 8)


def traits():
    rng = np.random.default_rng(0)
    effects = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], GROUPS)
    return effects[GROUP] + rng.normal(0, 0.7, (len(GROUP), 2))


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray], ids=["NumPy", "JAX"])
def test_beyond_the_size_for_inducing_rows_the_variances_are_still_remls(kind):
    """For balanced groups, REML is the analysis of variance."""
    y = traits()
    means = y.reshape(RECORDS, GROUPS, 2).mean(axis=0)
    noise = (y - means[GROUP]).T @ (y - means[GROUP]) / (GROUPS * (RECORDS - 1))
    model = jbrnn.fit(KEY, kind(CODES), kind(y), kernel=FACTOR)
    np.testing.assert_allclose(model.variances["noise"], noise, atol=2e-3)
    between = np.cov(means.T) - noise / RECORDS
    np.testing.assert_allclose(model.variances["kernel"], between, atol=2e-3)
    assert np.all(model.variance_errors["kernel"] > 0.05)


@pytest.mark.parametrize(
    "fit",
    [
        lambda x, y: jax.jit(lambda x: jbrnn.fit(KEY, x, y, kernel=FACTOR))(x),
        lambda x, y: jbrnn.distributed.fit(KEY, x, y, kernel=FACTOR),
    ],
    ids=["traced", "split"],
)
def test_where_the_distinct_rows_cannot_be_counted_the_user_chooses(fit):
    with pytest.raises(ValueError, match=r"inducing=False for the exact .*Local.* or inducing=32"):
        fit(CODES, traits())


def test_inducing_rows_that_leave_a_level_out_are_refused():
    y = traits()[:, 0]
    with pytest.raises(ValueError, match=r"of a factor's 100 levels .* would get no effect"):
        jbrnn.fit(KEY, CODES, y, kernel=FACTOR, inducing=40)
    model = jbrnn.fit(KEY, jnp.asarray(CODES[:70]), y[:70], kernel=FACTOR, inducing=40)
    assert model.status == Status.LEVELS_LEFT_OUT
    assert np.isnan(jbrnn.predict(model, CODES)).all()


@pytest.mark.parametrize(
    "settings",
    [{}, {"inducing": 20}, {"inducing": False, "likelihood": StudentT()}],
    ids=["by size", "inducing", "Student's t"],
)
def test_outputs_do_not_become_independent_in_silence(settings):
    with pytest.raises(ValueError, match="For independent outputs, pass rank=0"):
        jbrnn.fit(KEY, X, np.c_[Y, -Y], kernel=kernels.Gaussian(), **settings)


def test_correlated_outputs_learn_the_length_of_their_one_kernel():
    y = np.c_[Y, X[:, 2] - Y + np.random.default_rng(1).normal(0, 0.1, 100)]
    model = jbrnn.fit(KEY, X, y, kernel=kernels.Gaussian(), inducing=False)
    expected = np.c_[truth(NEW), NEW[:, 2] - truth(NEW)]
    assert rmse(jbrnn.predict(model, NEW), expected) < 0.15
    assert model.variances["kernel"][0, 1] < 0
