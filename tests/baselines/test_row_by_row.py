"""The perceptron and the competitive layer, against their rules in a Python loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbrnn import Status, baselines
from tests.cases import sample
from tests.distributed.shared import KEY, assert_same, on_shards, padded

X = sample(rows=49)[0]
SIDES = (X @ [1, -2, 0.5] > 0.3).astype(float)
CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
BLOBS = X / 10 + np.eye(3)[np.arange(49) % 3]


def test_the_perceptron_is_rosenblatts_rule():
    y, weights = np.c_[SIDES, X[:, 0] * X[:, 1] > 0], np.zeros((3, 2))
    for row, target in zip(np.tile(X, (7, 1)), np.tile(y, (7, 1)), strict=True):
        weights += 0.5 * np.outer(row, target - (row @ weights > 0.2))
    model = baselines.perceptron(X, y, rate=0.5, threshold=0.2, epochs=7, standardize=False)
    np.testing.assert_allclose(model.weights, weights, atol=1e-12)
    np.testing.assert_array_equal(baselines.predict(model, X), X @ weights > 0.2)
    assert float(model.missed) == np.sum(((X @ weights > 0.2) != y).any(axis=1))


@pytest.mark.parametrize("x", [X, X * [1e-4, 1, 1e5] + 1000], ids=["plain", "awkward units"])
def test_the_perceptron_separates_what_a_plane_can(x):
    with jax.transfer_guard("disallow"):
        model = baselines.perceptron(x, SIDES)
    assert (model.status, model.missed) == (Status.CONVERGED, 0)
    np.testing.assert_array_equal(x @ np.asarray(model.weights) > model.threshold, SIDES)


def test_of_the_sixteen_gates_only_xor_and_its_opposite_are_not_learned():
    gates = np.arange(16)[:, None] >> np.arange(4) & 1
    models = jax.vmap(lambda y: baselines.perceptron(CORNERS, y))(gates)
    expected = [Status.NOT_SEPARATED if i in (6, 9) else Status.CONVERGED for i in range(16)]
    assert models.status.tolist() == expected
    assert models.epochs.max() < 20


def test_given_weights_fire_as_they_should():
    model = baselines.perceptron(CORNERS, [0, 0, 1, 0], start=[1, -1], threshold=0)
    assert (model.weights.tolist(), model.epochs) == ([1, -1], 1)
    assert baselines.predict(model, CORNERS).tolist() == [0, 0, 1, 0]


def test_a_perceptron_resumes_with_its_threshold():
    twice = baselines.perceptron(X, SIDES, epochs=1, start=baselines.perceptron(X, SIDES, epochs=1))
    expected = baselines.perceptron(X, SIDES, epochs=2)
    assert_same((twice.weights, twice.threshold), (expected.weights, expected.threshold))


def test_the_perceptrons_labels_are_0_and_1():
    with pytest.raises(ValueError, match=r"only 0 and 1, but has -1\S* at row"):
        baselines.perceptron(X, 2 * SIDES - 1)
    assert baselines.perceptron(X, jnp.asarray(2 * SIDES - 1)).status == Status.BAD_LABELS


def test_the_winner_moves_towards_each_row():
    centers, counts = X[:4].copy(), np.arange(49) % 3
    for row in X.repeat(counts, axis=0):
        winner = np.linalg.norm(centers - row, axis=1).argmin()
        centers[winner] += 0.2 * (row - centers[winner])
    settings = {"rate": 0.2, "centers": X[:4], "epochs": 1, "shuffle": False, "weights": counts}
    layer = baselines.competitive(KEY, X, 4, **settings)
    squares = np.sum((X[:, None] - centers[None]) ** 2, axis=2)
    np.testing.assert_allclose(layer.centers, centers)
    np.testing.assert_array_equal(baselines.predict(layer, X), squares.argmin(axis=1))
    np.testing.assert_allclose(layer.inertia, counts @ squares.min(axis=1))
    np.testing.assert_array_equal(layer.sizes, np.bincount(squares.argmin(axis=1), counts))


def test_by_default_neurons_settle_on_means_and_a_dead_one_is_a_status():
    with jax.transfer_guard("disallow"):
        layer = baselines.competitive(KEY, BLOBS, 3, centers=0.3 * np.eye(3))
    np.testing.assert_allclose(layer.centers, [BLOBS[i::3].mean(axis=0) for i in range(3)])
    assert layer.status == Status.CONVERGED
    dead = baselines.competitive(KEY, BLOBS, 3, centers=np.diag([1.0, 1, 99]))
    broken = baselines.competitive(KEY, jnp.asarray(BLOBS).at[3].set(jnp.nan), 3, centers=X[:3])
    assert (dead.status, broken.status) == (Status.EMPTY_CLUSTER, Status.NONFINITE_INPUT)


def test_neurons_start_on_distinct_rows():
    x, weights = np.repeat([0, 5, 10, np.nan], 30), np.repeat([1, 1, 1, 0], 30)
    for seed in range(10):
        layer = baselines.competitive(jax.random.key(seed), x, 3, weights=weights)
        np.testing.assert_array_equal(np.sort(np.ravel(layer.centers)), [0, 5, 10])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"k": 50}, "at most the number"), ({"rate": 2}, "rate must"), ({"centers": X}, "centers")],
)
def test_bad_layers_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        baselines.competitive(KEY, X, **{"k": 3} | settings)


def test_every_shard_learns_from_all_rows():
    def learn(x, y, weights, axis_name="rows"):
        shared = {"weights": weights, "axis_name": axis_name}
        layer = baselines.competitive(KEY, x, 3, **shared)
        return baselines.perceptron(x, y, **shared), layer.centers, layer.sizes, layer.status

    arrays = padded(X, SIDES)
    assert_same(on_shards("shard_map", learn, *arrays)[0], learn(*arrays, None))
