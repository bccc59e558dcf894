"""Kernel fits in which float32's rounding of a large variance could pass for something else."""

import jax
import numpy as np
import pytest

import jbrnn
from jbrnn import kernels
from tests.cases import NEW, rmse, sample, truth

KEY = jax.random.key(0)


def process(x, y):
    return jbrnn.fit(KEY, x.astype("f4"), y.astype("f4"), kernel=kernels.Matern52())


@pytest.mark.parametrize("seed", range(4))
def test_outputs_that_share_all_their_noise_are_fitted(seed):
    """Their difference has no noise at all, to hide the kernel's rounding."""
    x, y = sample(seed, rows=80)
    both = np.c_[y, y + x[:, 2]]
    model = process(x, both)
    assert model.status == jbrnn.Status.CONVERGED
    assert rmse(jbrnn.predict(model, x.astype("f4")), both) < 0.12


@pytest.mark.usefixtures("optimized")
def test_the_mean_is_that_of_the_same_kernel_in_float64():
    x, y = sample(rows=2048)
    with jax.enable_x64(False):
        model = jax.jit(process)(x, y)
    length = float(model.kernel["kernel"].length)

    def covariance(a, b):
        differences = (a[:, None] - b[None]) / np.array(model.x_scaling.scale)
        s = np.sqrt(5 * np.sum(differences**2, axis=2)) / length
        return float(model.variances["kernel"]) * (1 + s + s**2 / 3) * np.exp(-s)

    v = covariance(x, x) + float(model.variances["noise"]) * np.eye(len(x))
    of_y, of_ones = np.linalg.solve(v, np.c_[y, np.ones_like(y)]).T
    intercept = of_y.sum() / of_ones.sum()
    expected = intercept + covariance(NEW, x) @ (of_y - intercept * of_ones)
    predicted = jbrnn.predict(model, NEW.astype("f4"))
    assert rmse(predicted, expected) < 2 / 3 * rmse(expected, truth(NEW))
