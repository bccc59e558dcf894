"""The smoothed sum of squares, against a bracketing root finder and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq

from jbrnn import xcm
from jbrnn.runtime import device
from jbrnn.xcm import smooth, smooth_kernel
from jbrnn.xcm.points import Points
from jbrnn.xcm.smoothed_distance import Smoothing
from tests.clouds import inertia, squares
from tests.xcm.marks import needs_pallas_kernels

RANDOM = np.random.default_rng(0)
X, CENTERS, WEIGHTS = RANDOM.normal(size=(40, 3)), RANDOM.normal(size=(5, 3)), RANDOM.random(40)
ARGUMENTS = {"centers": CENTERS, "x": X, "weights": WEIGHTS}
SMOOTHING = {"epsilon": 0.3, "tau": 0.1, "gamma": 0.05}


def by_bracketing(centers, x, weights, epsilon, tau, gamma):
    def excess(z, theta):
        return np.sum((z - theta + np.hypot(z - theta, tau)) / 2) - epsilon

    thetas = np.sqrt(squares(centers, x) + gamma**2)
    return weights @ np.square([brentq(excess, -1e4, 1e2, (t,), xtol=1e-14) for t in thetas])


@pytest.mark.parametrize(
    "smoothing", [(0.3, 0.1, 0.05), (2, 1e-3, 1e-5), (0.01, 1, 1), (1e-4,) * 3]
)
def test_the_value_is_that_of_the_definition(smoothing):
    arguments = ARGUMENTS | dict(zip(SMOOTHING, smoothing, strict=True))
    np.testing.assert_allclose(xcm.objective(**arguments), by_bracketing(**arguments), rtol=1e-9)


@pytest.mark.parametrize(("k", "d"), [(1000, 2), (3, 40)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_centres_or_dimensions_far_from_the_origin(k, d, dtype):
    generator = np.random.default_rng(k)
    centers, x = ((100 + generator.normal(size=(n, d))).astype(dtype) for n in (k, 40))
    value = xcm.objective(centers, x, tau=1e-3)
    expected = by_bracketing(centers, x, np.ones(40), 4e-3, 1e-3, 1e-5)
    assert value.dtype == dtype
    np.testing.assert_allclose(value, expected, rtol=1e-5 if dtype == np.float32 else 1e-9)


def test_every_derivative_agrees_with_finite_differences():
    arguments = ARGUMENTS | SMOOTHING
    gradients = jax.grad(lambda values: xcm.objective(**values))(arguments)
    for name, at in arguments.items():
        step = 1e-6 * np.random.default_rng(1).uniform(0.5, 1, np.shape(at))
        above, below = (by_bracketing(**arguments | {name: at + s}) for s in (step, -step))
        np.testing.assert_allclose(np.vdot(gradients[name], step), (above - below) / 2, rtol=1e-6)


def test_second_derivatives_agree_with_finite_differences():
    gradient = jax.jit(jax.grad(lambda centers: xcm.objective(centers, X, **SMOOTHING)))
    step = 1e-6 * np.random.default_rng(1).normal(size=CENTERS.shape)
    change = jax.jvp(gradient, (CENTERS,), (step,))[1]
    expected = (gradient(CENTERS + step) - gradient(CENTERS - step)) / 2
    np.testing.assert_allclose(change, expected, rtol=1e-5)


def test_it_tends_to_the_sum_of_squares():
    true = inertia(CENTERS, X, WEIGHTS)
    for tau in 10.0 ** -np.arange(2, 11, 2):
        assert 0 < xcm.objective(**ARGUMENTS, tau=tau) / true - 1 < 10 * tau


def test_a_smoothing_parameter_on_the_device_that_is_not_positive_gives_nan():
    assert np.isnan(xcm.objective(**ARGUMENTS, tau=jnp.array(-0.1)))


def test_weights_are_counts():
    counts, x = np.arange(40) % 3, X.copy()
    x[counts == 0] = np.nan
    both = jax.value_and_grad(xcm.objective)
    weighted = both(CENTERS, x, weights=counts, tau=0.1)
    repeated = both(CENTERS, np.repeat(X, counts, axis=0), tau=0.1)
    jax.tree.map(np.testing.assert_allclose, weighted, repeated)


def test_the_gradient_never_holds_rows_times_centres(monkeypatch):
    monkeypatch.setattr(device, "chunk_rows", lambda _: 512)
    centers, x = jnp.zeros((200, 2)), jnp.zeros((50_000, 2))
    gradient = jax.jit(jax.grad(lambda *both: xcm.objective(*both, tau=0.1), (0, 1)))
    held = gradient.lower(centers, x).compile().memory_analysis().temp_size_in_bytes
    assert held < 8 * len(centers) * len(x) / 4


@pytest.mark.parametrize(("n", "d", "k"), [(1000, 2, 30), (70, 1, 1), (333, 4, 100), (500, 16, 7)])
@pytest.mark.parametrize("tau", [0.02, 1e-5])
def test_the_fits_gradient_is_the_reference_one(n, d, k, tau):
    """In float32 on an H100, this runs the kernel."""
    generator = np.random.default_rng(n)
    arguments = (
        generator.normal(size=(k, d)),
        Points(generator.normal(size=(n, d)), generator.integers(3, size=n) * 1.0),
        Smoothing(*np.array([4 * tau, tau, tau / 100])),
    )
    expected = jax.jit(jax.value_and_grad(smooth.reference))(*arguments)
    with jax.default_matmul_precision("highest"):
        found = jax.jit(smooth.value_and_gradient)(*jax.tree.map(np.float32, arguments))
    for ours, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - np.float32(theirs)) < 1e-4 * np.linalg.norm(theirs)


def test_derivatives_beyond_the_kernel_come_from_the_reference():
    arguments = CENTERS, Points(X, WEIGHTS), Smoothing(**SMOOTHING)
    arguments = jax.tree.map(jnp.float32, arguments)
    for derive in (jax.grad, jax.hessian, lambda f: jax.grad(f, (0, 1, 2))):
        with jax.default_matmul_precision("highest"):
            ours, theirs = (
                jax.jit(derive(f))(*arguments) for f in (smooth.fused, smooth.reference)
            )
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-3), ours, theirs)


@needs_pallas_kernels
def test_the_kernel_lowers_without_a_gpu():
    """Pallas's interface changes between releases of JAX, and this shows it on any machine."""
    one = jnp.ones((), jnp.float32)
    arguments = one + np.zeros((30, 2), "f"), Points(*map(jnp.float32, (X[:, :2], WEIGHTS)))
    export = jax.export.export(jax.jit(smooth_kernel.value_and_gradient), platforms=["cuda"])
    assert "mosaic_gpu" in export(*arguments, Smoothing(one, one, one)).mlir_module()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tau": 0}, "tau must be one number"),
        ({"gamma": -1}, "gamma must be one number"),
        ({"centers": CENTERS[:, :2]}, r"centers must have shape \(5, 3\)"),
        ({"centers": CENTERS[:0]}, "centers must have shape"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        xcm.objective(**ARGUMENTS | SMOOTHING | change)
