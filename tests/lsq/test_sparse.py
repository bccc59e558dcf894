"""`least_squares` with an index, against dense algebra, closed forms and published minima."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from experiments.squares import graphs
from jbrnn import Status, least_squares
from jbrnn.linalg import sparsity
from jbrnn.lsq import sparse_plan
from jbrnn.runtime import device
from tests.lsq import patterns
from tests.lsq.patterns import FUNCTIONS, flat

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def is_the_dense_answer(result, given):
    assert result.status == Status.CONVERGED
    values, jacobians = jax.device_get(
        patterns.linearized(result.params, given["rows"], given["index"])
    )
    covariance = patterns.sandwich(values, jacobians)
    errors = np.diag(covariance) ** 0.5
    is_read = np.vstack(jacobians).any(axis=0)
    step, *_ = np.linalg.lstsq(np.vstack(jacobians), np.concatenate(values))
    assert abs(step[is_read] / errors[is_read]).max() < 1e-5
    np.testing.assert_allclose(flat(result.residuals), np.concatenate(values), atol=1e-12)
    np.testing.assert_allclose(flat(result.stderr)[is_read], errors[is_read], rtol=1e-6)
    assert flat(result.stderr)[~is_read].min() > 1e30
    shared = [0, -2, -1]
    np.testing.assert_allclose(result.covariance, covariance[shared][:, shared], rtol=1e-5)


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 8))])
def test_a_random_pattern_has_the_dense_minimum_and_errors(seed, monkeypatch):
    if seed % 2:  # Several chunks of rows, and several steps in a stage.
        monkeypatch.setattr(sparsity, "numbers_at_once", lambda: 450)
    given = patterns.problem(seed, leaves=40 + 9 * seed, hubs=5 + seed)
    is_the_dense_answer(least_squares(FUNCTIONS, **given), given)


def test_a_dense_solver_takes_an_index_too():
    given = patterns.problem(0)
    is_the_dense_answer(least_squares(FUNCTIONS, **given, solver="primal"), given)


@pytest.mark.parametrize(
    "settings",
    [
        {"bounds": ({"leaves": -1.0, "gain": 0.5}, {"gain": 0.5}), "loss": "huber", "scale": 0.03},
        slow({"acceleration": False, "jacobian": "forward", "noise": "learn"}),
    ],
)
def test_every_setting_gives_the_dense_solvers_result(settings):
    given = patterns.problem(0)
    given["params"] |= {"leaves": given["params"]["leaves"].clip(-1), "gain": 0.5}
    sparse, dense = (
        least_squares(FUNCTIONS, **given, **settings, solver=solver)
        for solver in ("auto", "primal")
    )
    assert sparse.status == dense.status == Status.CONVERGED
    np.testing.assert_allclose(sparse.history.cost[:5], dense.history.cost[:5], rtol=1e-8)
    np.testing.assert_allclose(flat(sparse.params), flat(dense.params), atol=1e-6)
    np.testing.assert_allclose(flat(sparse.stderr).clip(0, 9), flat(dense.stderr).clip(0, 9), 1e-4)


# Heights from their differences, by an instrument whose offset is unknown.
PAIRS = np.r_[np.c_[:30, 1:31], np.random.default_rng(0).integers(31, size=(34, 2))]
DESIGN = np.c_[np.eye(31)[PAIRS[:, 1]] - np.eye(31)[PAIRS[:, 0]], np.ones(64)]
RISES = DESIGN @ np.random.default_rng(1).normal(size=32) + np.random.default_rng(2).normal(size=64)
FLAT = {"heights": np.zeros(31), "offset": 0.0}


def levelling(p, rise):
    return p["heights"][1] - p["heights"][0] + p["offset"] - rise


@pytest.mark.parametrize(("dtype", "rtol"), [("f8", 1e-3), ("f4", 0.01)])
def test_a_gauge_gives_huge_errors_only_to_what_it_leaves_open(dtype, rtol):
    start = jax.tree.map(lambda a: np.asarray(a, dtype), FLAT)
    result = least_squares(levelling, start, rows=RISES.astype(dtype), index={"heights": PAIRS})
    best, (squares,), *_ = np.linalg.lstsq(DESIGN[:, 1:], RISES)
    error = (np.linalg.inv(DESIGN[:, 1:].T @ DESIGN[:, 1:])[-1, -1] * squares / (64 - 31)) ** 0.5
    assert (result.status, result.cost.dtype) == (Status.CONVERGED, np.dtype(dtype))
    np.testing.assert_allclose(
        np.diff(flat(result.params)[:31]), np.diff([0, *best[:30]]), atol=1e-3
    )
    assert float(result.stderr["offset"]) == pytest.approx(error, rel=rtol)
    assert result.stderr["heights"].min() > 1e4


def trend(p, row):
    t, y = row
    return p["levels"] + p["slope"] * t - y


def test_float32_has_the_errors_of_a_long_sum_right_or_else_huge():
    curves = np.repeat(np.arange(20_000), 10)
    times = np.tile(np.linspace(0, 1, 10), 20_000)
    y = np.random.default_rng(0).normal(size=200_000).astype("f4")
    start = {"levels": np.zeros(20_000, "f4"), "slope": np.float32(0)}

    def fit(t):
        rows = t.astype("f4"), y
        return least_squares(trend, start, rows=rows, index={"levels": curves}, noise=0.9)

    late = fit(50 + times)
    error = (0.9 / np.sum((times - 0.5) ** 2)) ** 0.5
    assert float(late.stderr["slope"]) == pytest.approx(error, rel=0.01)
    slope = (times - 0.5) @ y / np.sum((times - 0.5) ** 2)
    assert float(late.params["slope"]) == pytest.approx(slope, abs=error / 5)
    assert flat(fit(1 + 0 * times).stderr).min() > 1e6


def test_the_normal_equations_give_no_plausible_error_to_what_float32_hides():
    x = np.random.default_rng(0).normal(size=(200, 14)).astype("f4")
    x[:, 1] = x[:, 0] + 1e-4 * x[:, 1]
    result = least_squares(lambda p, x: x @ p - 1, np.zeros(14, "f4"), (x,), noise=1.0)
    exact = np.linalg.norm(np.linalg.pinv(x.astype(float)), axis=1)
    assert np.all(np.asarray(result.stderr[:2]) > 1000 * exact[:2])
    np.testing.assert_allclose(result.stderr[2:], exact[2:], rtol=0.02)


@pytest.mark.parametrize("is_sparse", [True, slow(False)])
def test_a_chain_that_float32_cannot_bend_has_not_converged(is_sparse, optimized):
    n = 1000
    bends = np.random.default_rng(0).normal(0, 1e-3, n - 2).astype("f4")
    ends = np.array([0, n // 2, n - 1])
    heights = np.float32([1, -1, 2])
    given = {
        "residuals": {
            "heights": lambda p, height: 10 * (p["f"] - height),
            "bends": lambda p, bend: 1000 * (jnp.diff(p["f"], 2) - bend),
        },
        "rows": {"heights": heights, "bends": bends},
        "index": {"heights": {"f": ends}, "bends": {"f": np.c_[: n - 2, 1 : n - 1, 2:n]}},
    }
    if not is_sparse:
        given = {
            "residuals": lambda p: jnp.r_[
                10 * (p["f"][ends] - heights), 1000 * (jnp.diff(p["f"], 2) - bends)
            ]
        }
    result = least_squares(params={"f": np.zeros(n, "f4")}, noise=1.0, **given)
    jacobian = np.r_[10 * np.eye(n)[ends], 1000 * np.diff(np.eye(n), 2, axis=0)]
    _, (least,), *_ = np.linalg.lstsq(jacobian, np.r_[10 * heights, 1000 * bends])
    assert 2 * float(result.cost) > 2 * least
    assert result.status == Status.STALLED


def test_an_anchor_that_reads_one_block_of_a_whole_entry_stays_sparse(monkeypatch):
    monkeypatch.setattr(sparse_plan, "_MOST_DENSE", 0)
    result = least_squares(
        {"rises": levelling, "anchor": jax.jit(lambda p: p["heights"][::30][1] - 7)},
        FLAT,
        rows={"rises": RISES, "anchor": None},
        index={"rises": {"heights": PAIRS}},
        noise={"rises": 1.0, "anchor": 0.01},
    )
    design = np.vstack([DESIGN, 10 * np.eye(32)[30]])
    np.testing.assert_allclose(flat(result.params), np.linalg.lstsq(design, [*RISES, 70])[0], 1e-6)
    np.testing.assert_allclose(flat(result.stderr) ** 2, np.diag(np.linalg.inv(design.T @ design)))


def test_split_rows_give_the_fit_of_all_and_its_derivative():
    def fit(rises):
        result = least_squares(
            levelling, FLAT, rows=rises, index={"heights": PAIRS}, axis_name="rows"
        )
        return result.params["offset"], result.stderr["offset"]

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "rows")
    split = jax.shard_map(fit, mesh=mesh, in_specs=PartitionSpec("rows"), out_specs=PartitionSpec())
    (offset, error), influence = jax.jit(jax.value_and_grad(split, has_aux=True))(RISES)
    exact = np.linalg.pinv(DESIGN)[-1]
    _, (squares,), *_ = np.linalg.lstsq(DESIGN[:, 1:], RISES)
    assert offset == pytest.approx(exact @ RISES)
    assert error == pytest.approx((exact @ exact * squares / 33) ** 0.5, rel=1e-3)
    np.testing.assert_allclose(influence, exact, atol=1e-9)


def lines(p, row):
    x, y = row
    return p["levels"] + p["sides"] + p["slope"] * x - y


def test_a_traced_index_maps_and_is_a_bad_start_out_of_range(monkeypatch):
    monkeypatch.setattr(sparse_plan, "_MOST_DENSE", 2)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 40))
    sides = rng.integers(2, size=40)
    groups = np.stack([rng.permutation(np.arange(40) % 8) for _ in range(4)])
    groups[2, 5], groups[3, 5] = 8, -1
    start = {"levels": np.zeros(8), "sides": np.zeros(2), "slope": 0.0}

    def fit(groups):
        return least_squares(lines, start, rows=(x, y), index={"levels": groups, "sides": sides})

    results = jax.vmap(fit)(groups)
    assert results.status.tolist() == [Status.CONVERGED] * 2 + [Status.BAD_START] * 2
    for i in range(2):
        design = np.c_[np.eye(8)[groups[i]], sides, x]
        best, (squares,), *_ = np.linalg.lstsq(design, y)
        variance = np.linalg.inv(design.T @ design)[-1, -1] * squares / 30
        assert results.params["slope"][i] == pytest.approx(best[-1])
        np.testing.assert_allclose(results.covariance[i], [[variance]], rtol=1e-3)
    with pytest.raises(ValueError, match=r"index\['heights'\] is traced.*NumPy"):
        jax.jit(lambda i: least_squares(levelling, FLAT, rows=RISES, index={"heights": i}))(PAIRS)


def response(p, row):
    dose, y = row
    return 1 / (1 + (dose / p["halves"]) ** p["slope"]) - y


def test_a_dose_of_zero_takes_a_difference_and_the_fit_stays_on_the_device():
    drugs = np.repeat(np.arange(3), 5)
    doses = np.tile([0, 0.5, 1, 2, 4], 3)
    y = 1 / (1 + (doses / (1 + drugs)) ** 0.7)
    start, rows, drugs = jax.device_put(({"halves": np.ones(3), "slope": 1.0}, (doses, y), drugs))
    with jax.transfer_guard("disallow"):
        result = least_squares(response, start, rows=rows, index={"halves": drugs})
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose(flat(result.params), [1, 2, 3, 0.7], rtol=1e-6)


@pytest.mark.slow
def test_a_point_that_one_camera_sees_spoils_no_other_error():
    bundle = graphs.street(0, cameras=8, points=300)
    is_kept = (bundle.point_of != 0) | (np.arange(len(bundle.pixels)) == 0)
    results = []
    for kept in is_kept, bundle.point_of != 0:
        some = bundle._replace(**{name: getattr(bundle, name)[kept] for name in bundle._fields[2:]})
        function, given = some.problem()
        results.append(least_squares(function, **given))
    once, never = (result.stderr["cameras"] for result in results)
    assert results[0].status == Status.CONVERGED
    assert min(once[:, :6].min(), results[0].stderr["points"].min()) > 1e6
    assert once[:, 6:].max() < 100
    np.testing.assert_allclose(once[:, 6:], never[:, 6:], rtol=0.01)


@pytest.mark.slow
@pytest.mark.skipif("JBRNN_DATA" not in os.environ, reason="The graphs' files are in JBRNN_DATA.")
@pytest.mark.parametrize(("read", "squares"), [(graphs.ladybug, 26_690), (graphs.m3500, 137.914)])
def test_the_published_minima_are_reached(read, squares, optimized):
    function, given = read().problem()
    with jax.numpy_rank_promotion("allow"):
        result = least_squares(function, **given, steps=25)
    assert 2 * result.cost == pytest.approx(squares, rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"index": {"heights": PAIRS + 1}}, r"index\['heights'\] holds 31 at row 29.*0 to 30"),
        ({"index": {"heights": jnp.array(PAIRS - 1)}}, r"holds -1 at row 0"),
        ({"index": {"heights": PAIRS / 2}}, r"holds 0.5 at row 0"),
        ({"index": {"heights": PAIRS + 2**32}}, "out of range"),
        ({"index": {"heights": PAIRS > 3}}, "whole numbers, not bool"),
        ({"index": {"heights": PAIRS.astype(str)}}, "np.unique"),
        ({"index": {"heights": PAIRS.T}}, r"index\['heights'\] has the shape \(2, 64\).*64 rows"),
        ({"index": {"heights": PAIRS[:, :, None]}}, r"shape \(64, 2, 1\)"),
        ({"index": {"heights": [[0, 1], [2]]}}, "as many blocks"),
        ({"index": {"heights": np.ma.masked_equal(PAIRS, 3)}}, "masked"),
        ({"index": {"height": PAIRS}}, "names 'height'"),
        ({"index": {"offset": PAIRS}}, r"params\['offset'\] has an index"),
        ({"index": PAIRS}, "must be dicts"),
        ({"params": np.zeros(31)}, "must be dicts"),
        ({"residuals": {"a": levelling}, "rows": {"a": RISES}}, "dict by the keys of residuals"),
        (
            {
                "residuals": {"a": levelling, "b": lambda p: jnp.diff(p["heights"])},
                "params": FLAT | {"heights": np.zeros(2000)},
                "rows": {"a": RISES, "b": None},
                "index": {"a": {"heights": PAIRS}},
            },
            r"residuals\['b'\] reads params\['heights'\] by more than a few",
        ),
    ],
)
def test_a_mistake_in_the_index_is_named(changes, message):
    given = {"residuals": levelling, "params": FLAT, "rows": RISES, "index": {"heights": PAIRS}}
    with pytest.raises(ValueError, match=message):
        least_squares(**(given | changes))


def test_what_cannot_be_held_is_refused(monkeypatch):
    start = FLAT | {"heights": np.zeros(3000)}
    pairs = np.random.default_rng(0).integers(3000, size=(20_000, 2))
    for memory, message in (2e7, "dense matrix of over 500 rows"), (1e6, "20,000 rows of 3"):
        monkeypatch.setattr(device, "memory", lambda memory=memory: memory)
        with pytest.raises(ValueError, match=message):
            least_squares(levelling, start, rows=np.zeros(20_000), index={"heights": pairs})
