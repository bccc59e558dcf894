"""The markers' tests against the projection itself, and where there is no signal."""

import jax
import numpy as np
import pytest
from scipy import stats

import jbrnn
from jbrnn import genetics, kernels
from tests.mixed import dense


def families(seed):
    """Returns 20 families of 15 full sibs, with unlinked markers."""
    rng = np.random.default_rng(seed)
    strands = rng.random((20, 1, 2, 2, 600)) < rng.uniform(0.2, 0.8, 600)
    passed_on = np.where(
        rng.random((20, 15, 2, 600)) < 0.5, strands[:, :, :, 0], strands[:, :, :, 1]
    )
    return passed_on.sum(axis=2).reshape(300, 600).astype(float), rng


def fitted(markers, y):
    return jbrnn.fit(jax.random.key(0), markers, y, kernel=kernels.Linear())


def test_z_divides_by_the_estimates_own_deviation():
    markers, rng = families(0)
    markers[:, 5] = 1
    y = markers[:, 7] + markers @ rng.normal(0, 0.03, 600) + rng.normal(size=300)
    model = fitted(markers, y)
    tests = genetics.associations(model)
    centred = markers - markers.mean(axis=0)
    kinship = centred @ centred.T / centred.var(axis=0).sum()
    v = float(model.variances["kernel"]) * kinship + float(model.variances["noise"]) * np.eye(300)
    p, _ = dense.projection(np.ones((300, 1)), v)
    with np.errstate(invalid="ignore"):
        expected = centred.T @ p @ y / np.sqrt(np.diagonal(centred.T @ p @ centred))
    np.testing.assert_allclose(tests.z, expected, atol=1e-4)
    np.testing.assert_allclose(tests.p, 2 * stats.norm.sf(abs(tests.z)))
    assert tests.p[7] < 1e-8
    assert abs(tests.effect[7] / tests.sd[7]) < 0.6 * tests.z[7]


@pytest.mark.parametrize("between_families", [0, 1])
def test_p_values_are_uniform_without_a_signal_also_among_families(between_families):
    ours = []
    naive = []
    for seed in range(8):
        markers, rng = families(seed)
        y = between_families * np.repeat(rng.normal(size=20), 15) + rng.normal(size=300)
        ours.append(genetics.associations(fitted(markers, y)).p)
        naive.append(stats.pearsonr(markers, y[:, None], axis=0).pvalue)
    assert stats.kstest(np.ravel(ours), "uniform").statistic < 0.03
    assert np.mean(np.array(ours) < 0.05) == pytest.approx(0.05, abs=0.012)
    assert (np.mean(np.array(naive) < 0.05) > 0.2) == between_families
