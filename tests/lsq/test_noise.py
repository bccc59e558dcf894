"""Known and learned noise, against weighted least squares and the evidence in closed form."""

import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jbrnn
from jbrnn import Status, least_squares

RNG = np.random.default_rng(0)
X = np.c_[np.ones(60), RNG.normal(size=(60, 2))]
DEVIATIONS = np.repeat([0.01, 1.0], 30)
Y = X @ [1, 2, 3] + DEVIATIONS * RNG.normal(size=60)


def two_instruments(p, x, y):
    errors = x @ p - y
    return {"fine": errors[:30], "rough": errors[30:]}


def weighted(deviations):
    design = X / deviations[:, None]
    return np.linalg.lstsq(design, Y / deviations)[0], np.linalg.inv(design.T @ design)


def restricted_maximum(design, y, sizes):
    """Returns the sets' variances with the most evidence, under a flat prior on the parameters."""

    def deviance(logs):
        deviations = np.repeat(np.exp(logs / 2), sizes)
        whitened = design / deviations[:, None]
        _, (squares,), *_ = np.linalg.lstsq(whitened, y / deviations)
        return squares + logs @ sizes + np.linalg.slogdet(whitened.T @ whitened)[1]

    tight = {"xatol": 1e-7, "fatol": 1e-12}
    return np.exp(
        scipy.optimize.minimize(deviance, [-3, -3], method="Nelder-Mead", options=tight).x
    )


def test_known_variances_weight_the_fit_and_alone_give_the_errors():
    variances = {"fine": 1e-4, "rough": np.linspace(1, 2, 30)}
    deviations = np.r_[np.full(30, 1e-4), variances["rough"]] ** 0.5
    result = least_squares(two_instruments, np.zeros(3), (X, Y), noise=variances)
    best, covariance = weighted(deviations)
    np.testing.assert_allclose(result.params, best)
    np.testing.assert_allclose(result.covariance, covariance)
    np.testing.assert_allclose(result.residuals["rough"], (X @ best - Y)[30:], atol=1e-8)
    np.testing.assert_array_equal(result.noise["rough"], variances["rough"])
    assert result.cost == pytest.approx(np.sum(((X @ best - Y) / deviations) ** 2) / 2)


def test_variances_go_with_their_rows_and_have_a_derivative():
    def level(variances):
        result = least_squares(lambda p, y: p - y, 0.0, rows=Y[:2], noise=variances)
        return result.params, result.stderr

    (mean, error), gradient = jax.value_and_grad(level, has_aux=True)(np.array([1.0, 3.0]))
    assert (mean, error) == pytest.approx((Y[:2] @ [0.75, 0.25], 0.75**0.5))
    np.testing.assert_allclose(gradient, np.array([3, -1]) * (Y[1] - Y[0]) / 16)


@pytest.mark.parametrize("unit", [1, 1e-9, 1e7])
def test_learned_variances_have_the_most_evidence_in_any_units(unit):
    units = np.repeat([unit, 1.0], 30)
    result = least_squares(
        two_instruments, np.zeros(3), (units[:, None] * X, units * Y), noise="learn"
    )
    variances = restricted_maximum(X, Y, np.array([30, 30]))
    best, covariance = weighted(np.repeat(variances, 30) ** 0.5)
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose([*result.noise.values()], variances * [unit**2, 1], rtol=1e-3)
    np.testing.assert_allclose(result.params, best, rtol=1e-6)
    np.testing.assert_allclose(result.covariance, covariance, rtol=1e-3)


def test_an_instrument_may_be_any_number_of_times_finer_than_another():
    errors = (Y - X @ [1, 2, 3]) * np.repeat([1e-6, 1], 30)
    result = least_squares(two_instruments, np.zeros(3), (X, X @ [1, 2, 3] + errors), noise="learn")
    _, (squares,), *_ = np.linalg.lstsq(X[:30], errors[:30])
    assert result.status == Status.CONVERGED
    assert result.noise["fine"] / squares == pytest.approx(1 / 27, rel=1e-3)


def test_a_prior_too_strong_for_float32_ends_as_stalled():
    def smoothing(f, y):
        return f - y, jnp.diff(f, 2)

    y = np.sin(np.linspace(0, 2, 400)) + np.random.default_rng(0).normal(0, 0.1, 400)
    result = least_squares(smoothing, np.zeros(400, "f4"), (y.astype("f4"),), noise="learn")
    assert result.status == Status.STALLED


def test_exact_constraints_do_not_drown_the_measurements():
    x = np.r_[np.tile([1.0, 1, 0], (30, 1)), X[30:]]
    result = least_squares(
        two_instruments, np.zeros(3), (x, np.r_[np.full(30, 3), Y[30:]]), noise="learn"
    )
    design = np.c_[X[30:, 1] - X[30:, 0], X[30:, 2]]
    best, (squares,), *_ = np.linalg.lstsq(design, Y[30:] - 3)
    errors = (np.diag(np.linalg.inv(design.T @ design)) * squares / 28) ** 0.5
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose(result.params[1:], best, rtol=1e-6)
    np.testing.assert_allclose(result.stderr[1:], errors, rtol=1e-3)


def test_outliers_do_not_set_the_variance_of_a_robust_fit():
    y = np.random.default_rng(0).normal(0, 3, 4000) + 1e6 * (np.arange(4000) % 100 == 0)
    result = least_squares(lambda p, y: p - y, 0.0, (y,), loss="cauchy", scale=3, noise="learn")
    assert result.status == Status.CONVERGED
    assert result.noise == pytest.approx(9, rel=0.1)
    assert result.stderr == pytest.approx(3 / 4000**0.5, rel=0.1)


def test_a_watched_fit_learns_a_sparse_prior_and_can_be_ended():
    rng = np.random.default_rng(1)
    seen = rng.integers(80, size=60)
    y = np.cumsum(rng.normal(0, 0.3, 80))[seen] + rng.normal(0, 0.1, 60)
    given = {
        "residuals": {"data": lambda p, y: p["f"] - y, "prior": lambda p: jnp.diff(p["f"])},
        "params": {"f": np.zeros(80)},
        "rows": {"data": y, "prior": None},
        "index": {"data": {"f": seen}, "prior": {"f": np.c_[:79, 1:80]}},
        "noise": "learn",
    }
    heard = []
    result = least_squares(**given, progress=lambda *report: heard.append(report))
    design = np.r_[np.eye(80)[seen], np.diff(np.eye(80), axis=0)]
    variances = restricted_maximum(design, np.r_[y, np.zeros(79)], np.array([60, 79]))
    precision = design.T / np.repeat(variances, [60, 79]) @ design
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose([*result.noise.values()], variances, rtol=2e-3)
    np.testing.assert_allclose(result.stderr["f"] ** 2, np.diag(np.linalg.inv(precision)), 2e-3)
    assert heard[-1] == (result.steps, pytest.approx(result.cost))
    assert result.covariance is None

    ended = least_squares(**given, progress=lambda steps, cost: steps >= 3)
    assert ended.status == Status.INTERRUPTED
    assert 3 <= ended.steps < result.steps
    np.testing.assert_allclose(ended.history.cost[:3], result.history.cost[:3])
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(lambda: least_squares(**given, progress=True))()


def test_a_solution_is_saved_whole():
    def residuals(p):
        return [jax.lax.complex(p[1, 2] - Y[:3], p[0, 5][0] - Y[3:6])]

    result = least_squares(residuals, {(1, 2): 0.0, (0, 5): [0.0]}, noise=2.0)
    file = io.BytesIO()
    jbrnn.save(file, result)
    loaded = jbrnn.load(io.BytesIO(file.getvalue()))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, result)
    np.testing.assert_allclose(loaded.residuals[0].imag, Y[3:6].mean() - Y[3:6])


def test_a_pickle_with_the_first_formats_names_and_fields_opens():
    result = jax.device_get(least_squares(two_instruments, np.zeros(3), (X, Y), noise="learn"))
    del vars(result)["residuals"], vars(result)["noise"]
    loaded = pickle.loads(pickle.dumps(result, 0).replace(b"lsq.solution", b"lsq.solving"))
    jax.tree.map(np.testing.assert_array_equal, loaded, result)
    assert loaded.residuals is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"noise": 0}, r"noise\['fine'\] holds 0.0"),
        ({"noise": {"fine": 1, "rough": np.r_[np.ones(29), np.nan]}}, r"holds nan at \[29\]"),
        ({"noise": {"fine": 1, "rough": None}}, r"noise\['rough'\] must be a variance"),
        ({"noise": "auto"}, "not 'auto'"),
        ({"noise": {"fine": 1}}, "for each array"),
        ({"noise": np.ones(60)}, r"shape \(30,\), and noise\['fine'\] of shape \(60,\)"),
        ({"residuals": lambda p, x, y: p[None] - x[:3], "noise": np.ones(3)}, "by row or by col"),
        ({"residuals": {"a": two_instruments}, "noise": {"b": 1}}, "keys of residuals"),
        ({"noise": "learn", "solver": "iterative"}, "gives errors"),
        ({"noise": "learn", "args": (X[:3], Y[:3])}, "more residuals than parameters"),
        ({"progress": "yes"}, "progress must be"),
    ],
)
def test_a_mistake_is_named(changes, message):
    given = {"residuals": two_instruments, "params": np.zeros(3), "args": (X, Y)}
    with pytest.raises(ValueError, match=message):
        least_squares(**(given | changes))


def test_a_derivative_through_learned_noise_is_refused():
    def level(y):
        return least_squares(two_instruments, np.zeros(3), (X, y), noise="learn").params[0]

    with pytest.raises(ValueError, match="pass that result's noise"):
        jax.grad(level)(Y)
