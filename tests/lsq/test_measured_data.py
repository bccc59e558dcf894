"""`least_squares` on what people measure: masks, offsets, whole numbers, zeros and constraints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from jbrnn import Status, least_squares
from tests.cases import compilations


def noise(sd, count=60):
    return np.random.default_rng(0).normal(0, sd, count)


@pytest.fixture
def without_x64():
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        yield


def decay(p, t, y):
    return p[0] * jnp.exp(-(t - t[0]) / p[1]) - y


def test_a_masked_value_is_refused_and_an_empty_mask_is_not():
    t = np.linspace(0, 4, 60)
    y = np.where(np.arange(60) % 10 == 3, -999, 3 * np.exp(-t / 1.5) + noise(0.05))
    y = np.ma.masked_equal(y, -999)
    with pytest.raises(ValueError, match=r"args\[1\] is masked at \[3\].*compressed"):
        least_squares(decay, np.ones(2), (t, y))
    with pytest.raises(ValueError, match=r"rows\['y'\] is masked"):
        least_squares(lambda p, row: p - row["y"], 1.0, rows={"y": y})
    result = least_squares(decay, np.ones(2), (t[~y.mask], y[~y.mask]))
    np.testing.assert_allclose(result.params, [2.988, 1.508], atol=1e-3)


SECONDS = 10.0 * np.arange(60)
DECAYING = 3 * np.exp(-SECONDS / 150) + noise(0.02)


def test_times_since_1970_are_fitted_with_x64():
    result = least_squares(decay, [1.0, 100.0], (1.7e9 + SECONDS, DECAYING))
    np.testing.assert_allclose(result.params, [2.998, 150.0], rtol=1e-3)


@pytest.mark.parametrize("t", [1.7e9 + SECONDS, 1.7e9 + 10.0 * np.arange(50_000)])
def test_times_that_float32_would_merge_are_refused(without_x64, t):
    with pytest.raises(ValueError, match=r"args\[0\].*x64"):
        least_squares(decay, [1.0, 100.0], (t, np.ones(len(t))))


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_whole_seconds_since_1970_keep_their_exact_differences(without_x64, kind):
    t = kind(1_700_000_000 + 10 * np.arange(60))
    result = least_squares(decay, np.array([1.0, 100.0]), (t, DECAYING))
    np.testing.assert_allclose(result.params, [2.998, 150.0], rtol=1e-3)


def test_offsets_that_no_column_shows_are_refused_too(without_x64):
    start, whole = np.array([1.0, 100.0]), 1_700_000_000 + 10 * np.arange(60)
    with pytest.raises(ValueError, match=r"other residuals in 32 bits.*x64"):
        least_squares(lambda p, both: decay(p, *both), start, (np.array([1.0 * whole, DECAYING]),))
    with pytest.raises(ValueError, match=r"other residuals in 32 bits.*x64"):
        least_squares(lambda p, t, y: decay(p, 1.0 * t, y), start, (whole, DECAYING))
    doubled = least_squares(lambda p, t: decay(p, t * 1, DECAYING), start, (jnp.asarray(whole),))
    assert doubled.status == Status.BAD_START


def test_large_numbers_that_do_no_harm_pass_even_under_a_transform(without_x64):
    x, y = np.linspace(0, 1, 60), 1e6 * (1 + np.linspace(0, 1, 60))

    def line(p, x, y):
        return p[0] + p[1] * x - y

    def fitted(scale):
        return least_squares(lambda p, x, y: line(p, scale * x, y), np.ones(2), (x, y)).params

    at_the_solution = least_squares(line, np.full(2, 1e6), (x, y))
    np.testing.assert_allclose(at_the_solution.params, 1e6, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(fitted)(2.0), [1e6, 5e5], rtol=1e-5)
    assert jax.grad(lambda scale: fitted(scale)[1])(1.0) == pytest.approx(-1e6, rel=1e-3)


def test_a_change_in_place_is_seen_without_x64(without_x64):
    target = np.ones(5)

    def residuals(p):
        return p - target

    for value in 2.0, 3.0:
        target[:] = value
        assert least_squares(residuals, 0.0).params == pytest.approx(value)


def resonance(p, f, y):
    return 1 - p[0] / (1 + ((f - p[1]) / p[2]) ** 2) - y


def test_a_narrow_resonance_needs_x64_however_its_frequencies_arrive():
    f, start = 5e9 + np.linspace(-5e3, 5e3, 60), np.array([0.5, 5e9, 500])
    y = resonance([0.6, 5e9 + 300, 400], f, 0) + noise(0.005)
    assert least_squares(resonance, start, (f, y)).params[2] == pytest.approx(398, abs=1)
    with jax.enable_x64(False):
        for call in (
            lambda: least_squares(resonance, start, (f, y)),
            lambda: least_squares(lambda p, row: resonance(p, *row), start, rows=(f, y)),
            lambda: least_squares(lambda p: resonance(p, f, y), start),
        ):
            with pytest.raises(ValueError, match="x64"):
                call()


def test_an_offset_that_numpy_takes_off_first_does_no_harm(without_x64):
    t, y = 1.7e9 + SECONDS, DECAYING.copy()
    result = least_squares(lambda p: decay(p, t, y), np.array([1.0, 100.0]))
    np.testing.assert_allclose(result.params, [2.998, 150.0], rtol=1e-3)


def test_whole_numbers_do_not_overflow_and_indices_stay_whole(without_x64):
    def parabola(p, x, which, y):
        return p[which] + p[1] * x**2 - y

    x, which = 1000 * np.arange(60), np.zeros(60, int)
    y = 2 + 3e-9 * x**2 + noise(0.1)
    result = least_squares(parabola, np.array([1, 1e-9]), (x, which, y))
    np.testing.assert_allclose(result.params, np.polyfit(x**2, y, 1)[::-1], rtol=1e-4)
    with pytest.raises(ValueError, match=r"int32 cannot hold.*x64"):
        least_squares(lambda p: parabola(p, x, which, y), np.array([1, 1e-9]))
    with pytest.raises(ValueError, match=r"int32 cannot hold.*x64"):
        least_squares(lambda p: parabola(p, jnp.asarray(x), which, y), np.array([1, 1e-9]))


def hill(p, dose, y):
    return p[0] + (p[1] - p[0]) / (1 + (dose / p[2]) ** p[3]) - y


@pytest.mark.parametrize("settings", [{}, {"jacobian": "reverse"}, {"bounds": (0, None)}], ids=str)
def test_a_dose_of_zero_gives_scipys_fit_and_errors(settings):
    dose = np.repeat([0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100], 3)
    y, start = hill([5, 100, 1.5, 0.8], dose, 0) + noise(2, 30), np.array([0, 90, 1, 1.0])
    best, covariance = scipy.optimize.curve_fit(lambda dose, *p: hill(p, dose, 0), dose, y, start)
    result = least_squares(hill, start, (dose, y), **settings)
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose(result.params, best, rtol=1e-4)
    np.testing.assert_allclose(result.stderr, np.diag(covariance) ** 0.5, rtol=1e-3)


def test_exact_constraints_leave_a_means_error_as_it_is():
    def constrained(p, y):
        return p[0] - y, (p[1] - p[0]) * np.ones(1000)

    y = noise(1, 30)
    result = least_squares(constrained, np.zeros(3), (y,))
    np.testing.assert_allclose(result.stderr[:2], y.std(ddof=1) / 30**0.5, rtol=1e-6)
    assert result.stderr[2] > 1e6  # Nothing determines it.


def test_each_set_has_its_own_variance_and_a_small_one_the_pooled():
    rng = np.random.default_rng(1)
    designs = {name: rng.normal(size=(n, 2)) for name, n in [("a", 40), ("b", 25), ("c", 2)]}
    deviations = {"a": 0.1, "b": 3, "c": 1}
    rows = {name: (x, rng.normal(0, deviations[name], len(x))) for name, x in designs.items()}
    result = least_squares(
        dict.fromkeys(rows, lambda p, row: row[0] @ p - row[1]), np.zeros(2), rows=rows
    )
    inverse = np.linalg.inv(sum(x.T @ x for x in designs.values()))
    middle = 0
    for name, (x, y) in rows.items():
        squares = np.sum((x @ np.array(result.params) - y) ** 2)
        variance = squares / (len(x) - np.trace(x @ inverse @ x.T))
        middle += (2 * float(result.cost) / 65 if name == "c" else variance) * x.T @ x
    np.testing.assert_allclose(result.covariance, inverse @ middle @ inverse, rtol=1e-8)


TARGET = np.zeros(3)


def from_the_target(p):
    return p - TARGET


@pytest.mark.usefixtures("programs_stay")
def test_a_change_in_what_the_function_reads_is_seen_and_no_change_compiles_nothing():
    for level in 1.0, 2.0:
        TARGET[:] = level
        assert least_squares(from_the_target, 0.0).params == pytest.approx(level)
    with compilations() as seen:
        least_squares(from_the_target, 0.0)
    assert not seen


def test_steps_that_run_out_have_no_derivative():
    def rate(y):
        return least_squares(decay, jnp.array([1.0, 100.0]), (SECONDS, y), steps=1).params[1]

    assert np.isnan(jax.grad(rate)(DECAYING)).all()
