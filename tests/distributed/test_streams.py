"""A stream gives the fit that its rows give in memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax

import jbrnn
from jbrnn import distributed, xcm
from jbrnn.core.layout import Layout
from jbrnn.distributed import Stream, row_summaries
from jbrnn.distributed.processes import AXIS, Processes
from jbrnn.distributed.reader import Reader
from jbrnn.distributed.sources import Piece, Source
from jbrnn.distributed.streams import Batches
from jbrnn.likelihoods import Ordinal, StudentT
from tests.distributed.shared import GRADES, KEY, LLOYD, SETTINGS, X, Y, alone, assert_same, devices

EDGES = [(0, 3), (3, 3), (3, 30), (30, 31), (31, 49)]


def fit(stream, **settings):
    return distributed.fit(KEY, stream, **{"devices": 1} | SETTINGS | settings)


@pytest.mark.parametrize("pin", [False, True])
def test_a_mapped_file(tmp_path, pin):
    np.save(tmp_path / "x.npy", X)
    stream = Stream(np.load(tmp_path / "x.npy", mmap_mode="r"), Y, batch=20, pin=pin)
    assert_same(fit(stream), alone())


def test_uneven_batches_from_one_buffer_on_two_devices():
    buffer = np.empty_like(X)

    def batches():
        for start, end in EDGES:
            buffer[: end - start] = X[start:end]
            yield buffer[: end - start], Y[start:end]

    assert_same(fit(Stream.of(batches, batch=20), devices=devices(2)), alone())


def test_an_epoch_reads_the_rows_once_and_each_trial_once_more():
    readings = []

    def batches():
        readings.append(None)
        return [(X, Y)]

    model = fit(Stream.of(batches, batch=20))
    before_and_after = 1 + 3 + 2  # The checks; the scaling; the posterior and its diagnostics.
    assert len(readings) == before_and_after + 12 + model.history.trials.sum()


def test_frames_whose_columns_move_and_whose_classes_come_late():
    order = np.argsort(Y)
    frame = pd.DataFrame(X[order], columns=["a", "b", "c"])
    grades = pd.Series(pd.Categorical(GRADES[order], ["low", "mid", "high"], ordered=True))
    batches = [(frame[a:b][["c", "a", "b"]] if a else frame[a:b], grades[a:b]) for a, b in EDGES]
    settings = {"likelihood": Ordinal(), "prior": "input"}
    actual = fit(Stream.of(batches, batch=20), **settings)
    assert actual.classes == ("low", "mid", "high")
    assert_same(actual, jbrnn.fit(KEY, frame, grades, **SETTINGS, **settings))


def test_an_ensemble_with_weights_outliers_and_two_outputs():
    weights, y = np.arange(49) % 3, np.column_stack([Y, Y**2])
    x = np.where(weights[:, None] > 0, X, np.nan)
    settings = {"likelihood": StudentT(), "members": 2}
    actual = fit(Stream(x, y, weights=weights, batch=20), **settings)
    assert_same(actual, jbrnn.fit(KEY, x, y, weights=weights, **SETTINGS, **settings))


@pytest.mark.parametrize(
    ("shape", "options"),
    [((33_001, 5), LLOYD), ((49, 2), xcm.Options.plain(stages=2))],
    ids=["sampled", "plain"],
)
def test_clusters(shape, options):
    x = np.random.default_rng(0).normal(size=shape)
    actual = distributed.cluster(KEY, Stream(x, batch=len(x) // 3), 4, options=options, devices=1)
    assert isinstance(actual.labels, np.ndarray)
    assert_same(actual, xcm.fit(KEY, x, 4, options=options))


def batches_of(x, size):
    source = Source(Piece(Stream(x, batch=size), None, None), has_targets=False)
    reader = Reader(source, [len(x)], Layout(), {"x": x.shape[1:], "weights": ()}, x.dtype)
    batches = Batches(Processes.of(1), reader)
    return batches, batches.columns()["x"]


def test_float32_sums_keep_their_digits_over_many_batches():
    batches, x = batches_of(np.full(1000, 0.1, np.float32), 1)
    np.testing.assert_allclose(batches.call(lambda x: lax.psum(x, AXIS), x), 100, rtol=2e-7)


def test_any_program_runs_as_it_does_under_vmap():
    """Loops of every kind, one of them batched, with a carry that differs by shard."""

    def program(x, limits):
        def total(values):
            return lax.psum(jnp.sum(values), AXIS)

        def halve(left, shift):
            return left / 2 + shift, lax.pmax(left.max(), AXIS)

        def grow(limit):
            return lax.while_loop(lambda s: total(abs(x) * s) < limit, lambda s: 2 * s, 1.0)

        left, tops = lax.scan(halve, x * lax.axis_index(AXIS).astype(x.dtype), jnp.arange(3.0))
        chosen = lax.cond(total(left) > 0, lambda: total(left**2), lambda: tops[0])
        return left[:, 0], (tops, chosen, jax.vmap(grow)(limits))

    (batches, x), limits = batches_of(X, 7), np.array([1.0, 500.0, 9000.0])
    by_row, common = batches.call(program, x, limits)
    mapped = jax.vmap(program, (0, None), (0, None), axis_name=AXIS)
    expected = jax.jit(mapped)(X.reshape(7, 7, 3), limits)
    assert_same((batches.local_rows(by_row), common), (expected[0].ravel(), expected[1]))


def test_a_bad_value_is_found_by_its_row(monkeypatch):
    monkeypatch.setattr(row_summaries, "_VALUES_AT_ONCE", 30)
    with pytest.raises(ValueError, match="from row 40: x holds infinity at row 2, column 1"):
        fit(Stream(np.where(X[42, 1] == X, np.inf, X), Y))


@pytest.mark.parametrize("later", [slice(None, None, -1), slice(48), [*range(49), 0]], ids=str)
def test_a_source_must_not_change(later):
    orders = iter([slice(None)])

    def batches():
        rows = next(orders, later)
        return [(X[rows], Y[rows])]

    stream = Stream.of(batches, batch=20)
    with pytest.raises(ValueError, match="changed since it was first read"):
        fit(stream)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Stream.of(iter([(X, Y)])), "read many times"),
        (lambda: Stream.of(X), "read many times"),
        (lambda: Stream(X, Y, batch=0), "batch must be"),
        (lambda: fit(Stream(X)), "needs y"),
        (lambda: fit(Stream(X, Y[1:])), "x has 49 and y has 48"),
        (lambda: fit(Stream(X, Y), y=Y), "holds its own y"),
        (lambda: fit(Stream(X, Y), over="members", members=2), "pass arrays"),
        (lambda: fit(Stream.of([X])), r"must be \(x, y\)"),
        (lambda: fit(Stream.of([])), "no rows"),
        (lambda: fit(Stream.of([(X, Y), (X[:, :2], Y)])), "same columns in x"),
        (functools.partial(distributed.cluster, KEY, Stream(X, Y), 2), "no y"),
        (functools.partial(distributed.cluster, KEY, Stream.of([(X, Y)]), 2), "x, None, weights"),
        (lambda: fit(Stream("x.npy", Y)), "x is a path"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
