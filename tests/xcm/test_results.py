"""Memberships and derivatives, against the smoothing's equation and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq

from jbrnn import xcm
from tests.clouds import UNIFORM, X, cluster, squares

KEY, QUICK = jax.random.key(0), xcm.Options.quick(tolerance=0)
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, len(X))


def test_memberships_are_the_slopes_at_the_root():
    clusters, tau = cluster(UNIFORM), 0.03
    theta = np.sqrt(squares(clusters.centers, UNIFORM) + (tau / 100) ** 2)

    def excess(z, own):
        return np.sum(z - own + np.hypot(z - own, tau)) / 2 - 4 * tau

    y = np.array([brentq(excess, -9, 9, (own,), xtol=1e-14) for own in theta])[:, None] - theta
    slopes = 1 + y / np.hypot(y, tau)
    expected = slopes / slopes.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(xcm.memberships(clusters, UNIFORM, tau), expected, rtol=1e-7)
    hard = xcm.memberships(clusters, UNIFORM, 1e-9)
    np.testing.assert_allclose(hard, np.eye(4)[clusters.labels], atol=1e-9)


@pytest.mark.parametrize("options", [xcm.Options(), QUICK], ids=["smoothed", "not smoothed"])
def test_default_memberships_are_soft_at_borders_in_any_units(options):
    clusters = cluster(UNIFORM, options=options)
    shares = np.array(xcm.memberships(clusters, UNIFORM))
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    np.testing.assert_array_equal(shares.argmax(axis=1), clusters.labels)
    assert shares.max(axis=1).min() < 0.8 < 0.95 < np.median(shares.max(axis=1))
    np.testing.assert_allclose(xcm.memberships(clusters, UNIFORM[:1]), shares[:1])
    tiny = 2.0**-400 * UNIFORM
    np.testing.assert_allclose(xcm.memberships(cluster(tiny, options=options), tiny), shares)


def test_an_outlier_leaves_the_other_rows_memberships():
    near, far = (np.vstack([UNIFORM[1:], [code, 0]]) for code in (-99, -99_999))
    shares = (xcm.memberships(cluster(x, options=QUICK), UNIFORM) for x in (near, far))
    assert all(0.95 < np.median(each.max(axis=1)) < 0.9999 for each in shares)


def test_memberships_of_awkward_input():
    clusters = cluster(UNIFORM)
    assert np.isnan(xcm.memberships(clusters, jnp.array([[0, np.nan], [0, 0]]))).sum(
        1
    ).tolist() == [4, 0]
    assert xcm.memberships(clusters, X[:0]).shape == (0, 4)
    same = np.ones_like(X)
    np.testing.assert_allclose(xcm.memberships(cluster(same, options=QUICK), same).sum(axis=1), 1)
    with pytest.raises(ValueError, match="tau must be one number"):
        xcm.memberships(clusters, X, tau=0)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_derivatives_agree_with_finite_differences_of_whole_fits(metric):
    generator = np.random.default_rng(1)
    start, direction = np.array(cluster().centers), generator.normal(size=(4, 2))

    def summary(x, weights):
        found = xcm.fit(
            KEY,
            x,
            4,
            weights=weights,
            centers=start,
            metric=metric,
            options=xcm.Options.quick(rounds=0, tolerance=0),
        )
        return (
            jnp.sum(direction * found.centers)
            + found.inertia / 100
            + jnp.sum(found.sizes**2) / 1000
        )

    steps = generator.normal(size=X.shape), generator.normal(size=len(X))

    @jax.jit
    def derivatives(x, weights):
        """One program gives the value, the gradient, and its change along the steps."""
        (value, gradient), (_, change) = jax.jvp(
            jax.value_and_grad(summary, (0, 1)), (x, weights), steps
        )
        return value, gradient, change

    def at(distance):
        return jax.device_get(derivatives(X + distance * steps[0], WEIGHTS + distance * steps[1]))

    _, gradient, change = at(0)
    above, gradient_above, _ = at(1e-6)
    below, gradient_below, _ = at(-1e-6)
    along_steps = sum(map(np.vdot, gradient, steps))
    np.testing.assert_allclose(along_steps, (above - below) / 2e-6, rtol=1e-6)
    for ours, high, low in zip(change, gradient_above, gradient_below, strict=True):
        np.testing.assert_allclose(ours, (high - low) / 2e-6, atol=1e-7)


def test_a_row_of_weight_0_may_hold_anything_and_shards_share_the_derivative():
    x, weights = X.copy(), WEIGHTS.copy()
    x[5], weights[5] = np.nan, 0

    def total(x, weights, axis_name=None):
        return xcm.fit(KEY, x, 4, weights=weights, options=QUICK, axis_name=axis_name).centers.sum()

    def sharded(x):
        return jax.vmap(lambda *own: total(*own, "rows"), axis_name="rows")(
            x.reshape(2, 60, 2), weights.reshape(2, 60)
        )[0]

    sizes = np.bincount(np.arange(120) % 4, weights)
    expected = np.repeat((weights / sizes[np.arange(120) % 4])[:, None], 2, axis=1)
    np.testing.assert_allclose(jax.jit(jax.grad(sharded))(x), expected)
