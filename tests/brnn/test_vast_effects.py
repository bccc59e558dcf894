"""Beside a network, the size of the fixed effects changes nothing but their own estimates."""

import jax
import numpy as np
import pytest

import jbrnn
from jbrnn import kernels

RNG = np.random.default_rng(2)
X = RNG.normal(size=(150, 8))
Y = X[:, 2:] @ RNG.normal(size=6) / 2 + RNG.normal(size=150)


@pytest.mark.parametrize(
    ("kernel", "dtype", "largest"), [(None, "f4", 1e4), (kernels.Linear(), "f8", 1e6)]
)
def test_vast_fixed_effects_leave_a_networks_fit_as_it_is(kernel, dtype, largest):
    def fitted(size):
        y = (Y + size * (X[:, 0] + X[:, 1])).astype(dtype)
        settings = {"fixed": [0, 1], "neurons": 2, "kernel": kernel}
        return jbrnn.fit(jax.random.key(0), X.astype(dtype), y, **settings)

    large = fitted(100)
    vast = fitted(largest)
    _, (squares,), *_ = np.linalg.lstsq(np.c_[X, np.ones(150)], Y)
    assert vast.status == jbrnn.Status.CONVERGED
    assert vast.variances["noise"] == pytest.approx(squares / (150 - 9), rel=0.1)
    assert vast.log_evidence == pytest.approx(large.log_evidence, abs=0.5)
    for name, variance in large.variances.items():
        assert vast.variances[name] == pytest.approx(float(variance), rel=0.05)
