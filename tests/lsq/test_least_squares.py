"""`least_squares` against closed forms, SciPy and NIST's certified values."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from jax.experimental.ode import odeint
from jax.sharding import PartitionSpec

import jbrnn
from experiments.squares import certified
from jbrnn import Status, least_squares, lm
from jbrnn.runtime import device

T = np.linspace(0, 4, 40)
Y = 3 * np.exp(-0.7 * T) + 0.5 + np.random.default_rng(0).normal(0, 0.05, 40)
START = np.ones(3)


def decay(p, t, y):
    return p[0] * jnp.exp(-p[1] * t) + p[2] - y


def by_row(p, row):
    return decay(p, *row)


def scipys(y=Y, start=START, **settings):
    tight = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)
    function = lambda p: p[0] * np.exp(-p[1] * T) + p[2] - y  # noqa: E731
    return scipy.optimize.least_squares(function, start, "3-point", **tight, **settings)


BEST = scipys()
COVARIANCE = np.linalg.inv(BEST.jac.T @ BEST.jac) * 2 * BEST.cost / 37


def by_sets(*ends):
    """The covariance when each stretch of rows has its own variance, or if short the pooled one."""
    inverse, middle = np.linalg.inv(BEST.jac.T @ BEST.jac), 0
    for jacobian, residuals in zip(np.split(BEST.jac, ends), np.split(BEST.fun, ends), strict=True):
        freedom = len(residuals) - np.trace(jacobian @ inverse @ jacobian.T)
        variance = residuals @ residuals / freedom if freedom > 3 else 2 * BEST.cost / 37
        middle += variance * jacobian.T @ jacobian
    return inverse @ middle @ inverse


def agrees(found, covariance=COVARIANCE):
    assert np.all(found.status == Status.CONVERGED)
    np.testing.assert_allclose(found.params, BEST.x, rtol=1e-7)
    np.testing.assert_allclose(found.cost, BEST.cost, rtol=1e-10)
    if covariance is not None:
        np.testing.assert_allclose(found.covariance, covariance, rtol=1e-5)
        np.testing.assert_allclose(found.stderr, np.diag(covariance) ** 0.5, rtol=1e-5)


@pytest.mark.parametrize("solver", ["auto", "primal", "dual", "iterative"])
def test_each_solver_finds_scipys_minimum_and_errors(solver):
    found = least_squares(decay, START, (T, Y), solver=solver)
    agrees(found, None if solver == "iterative" else COVARIANCE)
    assert (found.stderr is None) == (solver == "iterative")
    assert found.history.cost[-1] == pytest.approx(found.cost)
    assert np.all(np.diff(found.history.cost) < 1e-14)
    assert found.history.cost[0] > 2 * found.cost


@pytest.mark.parametrize("solver", ["auto", "primal", "dual", "iterative"])
def test_sets_of_rows_in_chunks_add_up_to_the_whole(solver, monkeypatch):
    for name in "chunk_rows", "large_chunk_rows":
        monkeypatch.setattr(device, name, lambda *_: 13)
    functions = {"early": by_row, "late": by_row, "last": lambda p: decay(p, T[-1], Y[-1])}
    rows = {"early": (T[:30], Y[:30]), "late": (T[30:-1], Y[30:-1]), "last": None}
    found = least_squares(functions, START, rows=rows, solver=solver)
    agrees(found, None if solver == "iterative" else by_sets(30, 39))


@pytest.mark.skipif("JBRNN_DATA" not in os.environ, reason="NIST's files are in JBRNN_DATA.")
@pytest.mark.parametrize("name", certified.MODELS)
def test_the_defaults_reach_nists_values(name):
    problem = certified.problem(name)
    for start in problem.starts:
        found = least_squares(problem.residuals, start, problem.args)
        assert found.status == Status.CONVERGED
        assert certified.digits(found.params, problem.params) >= 6
        # Lanczos1's residuals are at the rounding of its data.
        assert certified.digits(found.stderr, problem.stderr) >= (2 if name == "Lanczos1" else 5)


def test_the_units_do_not_matter():
    units = np.array([1e9, 1e-7, 1])
    plain = least_squares(decay, START, (T, Y))
    found = least_squares(lambda p: 1e-6 * decay(p / units, T, Y), START * units)
    np.testing.assert_allclose(found.params / units, plain.params, rtol=1e-8)
    np.testing.assert_allclose(found.stderr / units, plain.stderr, rtol=1e-6)
    np.testing.assert_allclose(1e12 * found.history.cost[:5], plain.history.cost[:5], rtol=1e-8)


@pytest.mark.parametrize(
    ("start", "unit", "outlier"), [(-3, 1, 0), (-10, 1, 0), (1, 1e-10, 0), (1, 1, 1e6), (1, 1, 1e8)]
)
def test_float32_does_not_stop_for_a_stale_damping_or_a_vast_outlier(start, unit, outlier):
    y = Y - 0.5 + np.where(np.arange(40) == 20, outlier, 0)
    given = [a.astype("f4") for a in (np.array([1, start]), T, unit * y)]
    found = least_squares(
        plain_decay, given[0], given[1:], **{"loss": "huber", "scale": 0.1} if outlier else {}
    )
    np.testing.assert_allclose(found.params / np.float32([unit, 1]), [3, 0.7], rtol=0.02)
    assert found.status == Status.CONVERGED


def plain_decay(p, t, y):
    return p[0] * jnp.exp(-p[1] * t) - y


def test_frames_series_and_lists_are_taken_as_people_mean_them():
    def named(p, data, scale):
        return scale[0] * decay([p["a"], p["b"], p["c"]], data["t"], data["y"])

    frame, start = pd.DataFrame({"t": T, "y": Y}), pd.Series(1.0, index=list("abc"))
    for given in {"args": (frame, [2.0, 3.0])}, {"rows": frame, "args": ([2.0, 3.0],)}:
        found = least_squares(named, start, **given)
        np.testing.assert_allclose([*found.params.values()], BEST.x, rtol=1e-7)


def test_any_pytree_serves_as_parameters_arguments_and_residuals():
    def residuals(p, data, name, power):
        errors = decay([p["size"], *p["rest"]], data["t"] ** power, data[name])
        return {
            "first": jax.lax.complex(errors[:10], errors[10:20]),
            "second": errors[20:].reshape(4, 5),
        }

    start = {"size": 1, "rest": [1.0, np.float64(1)]}
    found = least_squares(residuals, start, ({"t": T, "y": Y}, "y", 1))
    np.testing.assert_allclose([found.params["size"], *found.params["rest"]], BEST.x, rtol=1e-7)
    assert found.stderr["size"] == pytest.approx(by_sets(20)[0, 0] ** 0.5, rel=1e-5)


@pytest.mark.parametrize("m", [8, 14])
def test_qr_keeps_digits_in_float32_that_the_normal_equations_lose(m):
    generator = np.random.default_rng(0)
    u, _, v = np.linalg.svd(generator.normal(size=(60, m)), full_matrices=False)
    a, b = (u * np.geomspace(1, 1e-4, m) @ v).astype("f4"), generator.normal(size=60).astype("f4")
    b = a @ np.ones(m, "f4") + 1e-4 * b
    exact, (squares,), *_ = np.linalg.lstsq(a.astype(float), b.astype(float))
    errors = np.linalg.norm(np.linalg.pinv(a.astype(float)), axis=1) * (squares / (60 - m)) ** 0.5
    found = least_squares(lambda p, a, b: a @ p - b, np.zeros(m, "f4"), (a, b), solver="qr")
    assert (found.params.dtype, found.status) == (np.float32, Status.CONVERGED)
    assert abs((found.params - exact.astype("f4")) / errors.astype("f4")).max() < 0.05
    np.testing.assert_allclose(found.stderr, errors, rtol=0.01)


def test_with_fewer_residuals_than_parameters_the_errors_are_infinite():
    found = least_squares(lambda p: jnp.sum(p**2) - 4, np.ones(20))
    assert found.status == Status.CONVERGED
    np.testing.assert_allclose(found.params, np.full(20, 0.2**0.5))
    assert found.covariance is None
    assert np.all(found.stderr == np.inf)


def test_a_parameter_that_the_residuals_do_not_determine_has_a_vast_error():
    found = least_squares(lambda p: decay(p, T, Y - p[3]), np.ones(5))
    assert found.cost == pytest.approx(BEST.cost)
    assert np.all(found.stderr[2:] > 1e6)
    assert found.stderr[1] == pytest.approx((COVARIANCE[1, 1] * 37 / 35) ** 0.5, rel=0.05)


def test_acceleration_follows_a_curved_valley_in_fewer_steps():
    def valley(p):
        return jnp.array([1000 * (p[1] - p[0] ** 2), 1 - p[0]])

    found = [least_squares(valley, np.array([-1.2, 1]), acceleration=a) for a in (True, False)]
    np.testing.assert_allclose([each.params for each in found], 1)
    assert 3 * found[0].steps < found[1].steps


@pytest.mark.parametrize(
    "bounds",
    [
        ([0, 0.8, 0], [9, 9, 9]),
        ([0, 0, 0.6], [2.5, 9, 9]),
        ([1, 1, 1], [9, 9, 9]),
        ([-9, -9, -9], [9, 9, 9]),
    ],
)
def test_bounds_give_scipys_minimum(bounds):
    found = least_squares(decay, START, (T, Y), bounds=bounds)
    assert found.status == Status.CONVERGED
    np.testing.assert_allclose(found.params, scipys(bounds=bounds).x, rtol=1e-6)


def test_many_bounds_give_the_nonnegative_solution():
    a, b = np.split(np.random.default_rng(1).normal(size=(60, 31)), [30], axis=1)
    found = least_squares(lambda p: a @ p - b[:, 0], np.ones(30), bounds=(0, None))
    np.testing.assert_allclose(found.params, scipy.optimize.nnls(a, b[:, 0])[0], atol=1e-8)
    assert np.sum(found.params == 0) == np.sum(scipy.optimize.nnls(a, b[:, 0])[0] == 0) > 5


def test_equal_bounds_fix_a_parameter():
    def line(p):
        return p["slope"] * T + p["level"] - Y

    found = least_squares(line, {"slope": 0, "level": 2}, bounds=({"level": 2}, {"level": 2}))
    slope = T @ (Y - 2) / (T @ T)
    assert found.params == pytest.approx({"slope": slope, "level": 2})
    error = np.sum((slope * T + 2 - Y) ** 2) / 39 / (T @ T)
    assert found.stderr == pytest.approx({"slope": error**0.5, "level": 0})


def test_a_step_may_not_end_where_there_is_no_value_or_no_slope():
    found = least_squares(lambda p: jnp.log(p) + 5, 1.0, acceleration=False)
    assert (found.params, found.status) == (pytest.approx(np.exp(-5)), Status.CONVERGED)
    assert found.history.trials[0] > 1
    found = least_squares(lambda p: jnp.sqrt(p) - 0.1, 1.0, bounds=(0, 2), acceleration=False)
    assert (found.params, found.status) == (pytest.approx(0.01), Status.CONVERGED)


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy", "arctan"])
def test_a_robust_loss_is_scipys(loss):
    y, start = Y + 3 * (np.arange(40) % 13 == 5), np.array([3, 1, 0.5])
    found, theirs = (
        least_squares(decay, start, (T, y), loss=loss, scale=0.1),
        scipys(y, start, loss=loss, f_scale=0.1),
    )
    np.testing.assert_allclose(found.params, theirs.x, rtol=1e-6)
    assert found.cost == pytest.approx(theirs.cost)
    np.testing.assert_allclose(found.stderr, np.diag(COVARIANCE) ** 0.5, rtol=0.5)


def test_a_batchs_robust_errors_are_the_spread_of_its_estimates():
    ys = np.random.default_rng(0).standard_t(2, (1001, 100))
    fit = functools.partial(least_squares, lambda p, y: p - y, 0.0, loss="huber", steps=50)
    found = jax.vmap(lambda y: fit(args=(y,)))(ys)
    assert np.all(found.status == Status.CONVERGED)
    assert np.mean(found.stderr**2) == pytest.approx(float(found.params.var()), rel=0.1)
    alone = fit(args=(ys[-1],))
    assert (alone.steps, alone.params) == (found.steps[-1], pytest.approx(float(found.params[-1])))
    np.testing.assert_allclose(alone.history.cost, found.history.cost[-1])


def differences(function, at=Y):
    steps = 1e-4 * np.eye(len(at))[::8]
    return [(function(at + step) - function(at - step)) / 2e-4 for step in steps]


WAYS = {
    "args": lambda y: least_squares(decay, START, (T, y)),
    "rows": lambda y: least_squares(by_row, START, rows=(T, y), solver="iterative"),
    "closure": lambda y: least_squares(lambda p: decay(p, T, y), START, loss="cauchy", scale=0.1),
    "bounds": lambda y: least_squares(decay, START, (T, y), bounds=(0.6, 5)),
}


@pytest.mark.parametrize("way", WAYS)
def test_derivatives_are_those_of_the_minimum(way):
    @jax.jit
    def value(y):
        found = WAYS[way](y)
        return found.params.sum() + found.cost + (found.stderr[1] if way == "args" else 0)

    np.testing.assert_allclose(jax.grad(value)(Y)[::8], differences(value), rtol=2e-3)


def test_a_closure_is_differentiated_without_jit_and_a_bound_is_refused():
    assert jax.grad(lambda a: least_squares(lambda p: p**2 - a, 1.0).params)(4.0) == pytest.approx(
        0.25
    )
    with pytest.raises(ValueError, match="no derivative in bounds"):
        jax.grad(lambda a: least_squares(lambda p: p, 2.0, bounds=(a, None)).params)(1.0)


@pytest.mark.parametrize("solver", ["auto", "primal", "iterative"])
def test_split_rows_give_the_fit_of_all_and_its_derivative(solver):
    def fit(y, t):
        return least_squares(by_row, START, rows=(t, y), axis_name="rows", solver=solver)

    devices = jax.devices("cpu")[:4]
    mesh = jax.sharding.Mesh(devices, "rows")
    split = jax.jit(
        jax.shard_map(fit, mesh=mesh, in_specs=PartitionSpec("rows"), out_specs=PartitionSpec())
    )
    agrees(split(Y, T), None if solver == "iterative" else COVARIANCE)
    if solver == "auto":
        slopes = jax.grad(lambda y: split(y, T).params[1])(Y)
        np.testing.assert_allclose(slopes[::8], differences(lambda y: scipys(y).x[1]), rtol=1e-3)
        found = jax.pmap(fit, "rows", devices=devices)(Y.reshape(4, -1), T.reshape(4, -1))
        agrees(jax.tree.map(lambda a: np.asarray(a)[3], found))


def test_a_fit_of_device_arrays_stays_on_the_device():
    start, args = jax.device_put((START, (T, Y)))
    with jax.transfer_guard("disallow"):
        found = least_squares(decay, start, args)
    agrees(found)


def test_functions_with_only_one_mode_of_differentiation():
    def reverse(p):
        return odeint(lambda y, _, k: -k * (y - p[2]), p[0] + p[2], T, p[1]) - Y

    def forward(p):
        return decay(
            jax.lax.while_loop(lambda a: a[0] < 1, lambda a: (1, a[1] * 2), (0, p / 2))[1], T, Y
        )

    for found in least_squares(reverse, START, jacobian="reverse"), least_squares(forward, START):
        np.testing.assert_allclose(found.params, BEST.x, rtol=1e-4)
    with pytest.raises(TypeError, match='jacobian="reverse"'):
        least_squares(reverse, START)


def test_a_bad_start_and_a_limit_on_steps_are_statuses():
    def fit(start, y=Y, **settings):
        return least_squares(decay, jnp.asarray(start), (T, y), **settings)

    found = fit([1, -1e9, 1])
    assert (found.status, found.params.tolist()) == (Status.BAD_START, [1, -1e9, 1])
    assert fit(START, np.where(T > 3, np.nan, Y)).status == Status.BAD_START
    assert fit(START, bounds=(jnp.ones(3), jnp.zeros(3))).status == Status.BAD_START
    assert fit(START, steps=2).status == Status.EPOCH_LIMIT


def test_auto_turns_to_the_iterative_solver_and_the_others_are_refused(monkeypatch):
    def chain(p):
        return jnp.r_[p**3 + p - 2, jnp.diff(p)]

    monkeypatch.setattr(device, "memory", lambda: 5e7)
    found = least_squares(chain, np.zeros(2000))
    np.testing.assert_allclose(found.params, 1)
    with pytest.raises(ValueError, match=r'2,000 parameters.*solver="iterative"'):
        least_squares(chain, np.zeros(2000), solver="primal")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": [1, np.nan, 1]}, r"params\[1\] is not finite"),
        ({"params": [jnp.tanh]}, "equinox.partition"),
        ({"params": {}}, "at least one number"),
        ({"args": T}, "args must be a tuple"),
        ({"residuals": Y}, "residuals must be a function"),
        ({"residuals": lambda *_: None}, "must return arrays"),
        ({"residuals": {"a": decay}, "rows": {"b": T}}, "keys of residuals"),
        ({"rows": (T, Y[1:])}, r"share a first axis.*\(39,\)"),
        ({"rows": {"y": np.r_[Y, np.nan]}}, r"rows\['y'\] holds NaN at row 40"),
        ({"bounds": (0, [2, 0.5, 2])}, r"params\[1\] starts outside"),
        ({"bounds": (2, 0)}, "lower bound"),
        ({"bounds": ([0, 0], 9)}, "like params"),
        ({"bounds": [(0, 9)] * 3}, "must be a pair"),
        ({"loss": "hubert"}, "'huber'"),
        ({"scale": 0}, "scale must be"),
        ({"solver": "lm"}, "'iterative'"),
        ({"solver": lm.Iterative(rank=0)}, "rank"),
        ({"axis_name": "rows"}, "Pass rows"),
    ],
)
def test_a_mistake_is_named(changes, message):
    given = {"residuals": decay, "params": START, "args": (T, Y)} | changes
    with pytest.raises(ValueError, match=message):
        jbrnn.least_squares(**given)
