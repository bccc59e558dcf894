"""The split-merge search, and what large tables need: cosines, half precision and long sums."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from jbrnn import Status, distributed, xcm
from jbrnn.runtime import device, tuning
from jbrnn.xcm import arguments, bounds, program
from jbrnn.xcm import options as settings
from jbrnn.xcm.lloyd import LloydState
from jbrnn.xcm.state import State
from tests.clouds import PLAIN, UNIFORM, X, assert_consistent, blobs, cluster, same_partition

KEY, QUICK = jax.random.key(0), xcm.Options.quick()
LONG = xcm.Options(search="split-merge")
MIDDLES = np.random.default_rng(0).normal(size=(60, 40))
WIDE, GROUPS = blobs(MIDDLES, rows=1500, spread=0.3)
WIDE = WIDE.astype(np.float32)
LENGTHS = np.exp(np.random.default_rng(1).uniform(-30, 30, (1500, 1))).astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "k", "options", "search"),
    [
        ((20_000, 16), 25, xcm.Options(), "genetic"),
        ((85_900, 2), 100, xcm.Options(), "genetic"),
        ((70_000, 100), 256, xcm.Options(), "split-merge"),
        ((1000, 1), 300, xcm.Options(), "split-merge"),
        ((70_000, 100), 256, PLAIN, "genetic"),
    ],
)
def test_the_search_is_chosen_from_the_shapes(shape, k, options, search):
    assert (
        settings.checked(options, np.dtype("f"), settings.Shape(*shape, shape[0]), k).search
        == search
    )


def test_every_group_gets_a_centre_where_k_means_misses_some():
    for seed in range(5):
        clusters = cluster(WIDE, 60, seed, options=QUICK)
        assert same_partition(clusters.labels, GROUPS)
    assert not same_partition(
        KMeans(60, init="random", n_init=10, random_state=0).fit_predict(WIDE), GROUPS
    )
    assert clusters.status == Status.CONVERGED
    assert_consistent(clusters, WIDE)
    jax.tree.map(np.testing.assert_array_equal, clusters, cluster(WIDE, 60, seed, options=QUICK))


def test_many_centres_move_in_a_round():
    crowded = WIDE[np.argsort(GROUPS, kind="stable")[:60]]  # All in three groups.
    found = cluster(WIDE, 60, centers=crowded, options=xcm.Options.quick(rounds=7))
    assert same_partition(found.labels, GROUPS)


def test_overlapping_rows_end_below_k_means_and_smoothing_lowers_them_further():
    x = np.random.default_rng(0).normal(size=(4000, 12)).astype(np.float32)
    smoothed, sharp = (
        np.mean(
            [
                cluster(x, 100, seed, options=dataclasses.replace(LONG, stages=stages)).inertia
                for seed in range(3)
            ]
        )
        for stages in (3, 0)
    )
    assert smoothed < 0.997 * sharp
    assert sharp < KMeans(100, n_init=5, random_state=0).fit(x).inertia_


def test_a_grid_of_tight_blobs_gets_one_centre_each_on_every_seed():
    x, which = blobs(list(itertools.product(range(5), repeat=2)), rows=5000, spread=0.05)
    assert all(
        same_partition(cluster(x, 25, seed, options=QUICK).labels, which) for seed in range(20)
    )


def test_awkward_rows():
    """They share the compilation of the other tests."""
    for x in (
        WIDE + np.float32(1e5),
        WIDE * np.float32(1e-15),
        WIDE + np.float32(1e4) * (GROUPS[:, None] < 9),
    ):
        clusters = cluster(x, 60, options=QUICK)
        assert same_partition(clusters.labels, GROUPS)
        assert_consistent(clusters, x)
    for distinct in (1, 7):  # Lloyd's steps would chase the means' rounding for a while.
        few = cluster(WIDE[np.arange(1500) % distinct], 60, options=xcm.Options.quick(iterations=9))
        assert (few.status, few.inertia) == (Status.FEW_DISTINCT_ROWS, 0)
    weights = np.arange(1500) // 60 % 3
    holed = cluster(
        np.where(weights[:, None] > 0, WIDE, np.float32("nan")), 60, weights=weights, options=QUICK
    )
    assert same_partition(holed.labels[weights > 0], GROUPS[weights > 0])
    np.testing.assert_array_equal(holed.sizes, 24)
    failed = cluster(jnp.asarray(WIDE).at[3, 1].set(np.inf), 60, options=QUICK)
    assert failed.status == Status.NONFINITE_INPUT


@pytest.mark.parametrize("k", [1, 30])
def test_one_cluster_and_one_for_each_row(k):
    clusters = cluster(WIDE[:30], k, options=LONG)
    assert clusters.status == Status.CONVERGED
    assert clusters.inertia == pytest.approx(30 * WIDE[:30].var(axis=0).sum() * (k == 1))


def test_skipping_rows_ends_at_the_same_centres(monkeypatch):
    x = np.random.default_rng(0).normal(size=(3000, 5))
    parsed = arguments.parse(x, 40, None, None, "euclidean", xcm.Options.quick(tolerance=0), None)

    def descend(parsed):
        first = State(LloydState.at(x[:40] / 2), None, None, variance=jnp.ones(()))
        return program.descend(parsed.problem(), first, 500)[0].descent

    descents = []
    monkeypatch.setattr(device, "on_cpu", lambda: True)
    for skips in (True, False):
        monkeypatch.setattr(bounds, "pays", lambda *_, skips=skips: skips)
        descents.append(jax.jit(lambda parsed: descend(parsed))(parsed))
    assert descents[0].steps > 2 * bounds.FIRST_STEP
    np.testing.assert_allclose(descents[0].best.centers, descents[1].best.centers, atol=1e-12)


def test_a_gpus_path_finds_the_groups_too(monkeypatch):
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    monkeypatch.setattr(device, "memory", lambda: 2**36)
    clusters = xcm.fit(KEY, WIDE[:1499], 60, options=xcm.Options.quick(stages=1))
    assert same_partition(clusters.labels, GROUPS[:1499])
    assert_consistent(clusters, WIDE[:1499])


@pytest.mark.parametrize(
    "options", [xcm.Options.quick(stages=1), xcm.Options(starts=2)], ids=["split-merge", "genetic"]
)
def test_cosines_end_at_a_fixed_point_of_spherical_k_means(options):
    x, weights = WIDE * LENGTHS, np.arange(1500) % 4
    clusters = cluster(
        x, 12, weights=weights, metric="cosine", options=dataclasses.replace(options, tolerance=0)
    )
    unit, centers, labels = (
        normalize(x.astype(float)),
        np.array(clusters.centers),
        np.array(clusters.labels),
    )
    assert clusters.status == Status.CONVERGED
    np.testing.assert_array_equal(labels, (unit @ centers.T).argmax(axis=1))
    np.testing.assert_array_equal(labels, xcm.predict(clusters, WIDE))
    np.testing.assert_allclose(
        centers, normalize((weights * np.eye(12)[:, labels]) @ unit), atol=1e-6
    )
    np.testing.assert_allclose(
        clusters.inertia, 2 * weights @ (1 - (unit @ centers.T).max(1)), rtol=1e-5
    )


def test_cosines_of_few_or_opposite_directions():
    rays = np.resize([[1, 3], [2, 1]], X.shape) * np.arange(1.0, 121)[:, None]
    assert cluster(rays, metric="cosine", options=QUICK).status == Status.FEW_DISTINCT_ROWS
    opposite = xcm.fit(KEY, [1.0, -2.0], 1, metric="cosine", options=QUICK)
    assert (abs(float(opposite.centers[0, 0])), opposite.inertia) == (1, 4)


def test_a_row_of_zeros_has_no_cosine():
    x, weights = X.copy(), np.ones(120)
    x[17], weights[17] = 0, 0
    given = {"metric": "cosine", "options": QUICK}
    left_out = cluster(x, weights=weights, **given)
    assert (left_out.status, left_out.labels[17]) == (Status.CONVERGED, 4)
    assert cluster(jnp.asarray(x), **given).status == Status.NONFINITE_INPUT
    for call in (
        lambda: cluster(x, **given),
        lambda: xcm.predict(left_out, x),
        lambda: xcm.memberships(left_out, x.tolist()),
        lambda: distributed.cluster(KEY, distributed.Stream(x), 4, **given),
    ):
        with pytest.raises(ValueError, match="x holds only zeros in row 17,"):
            call()


@pytest.mark.parametrize(
    ("dtype", "options"), [(jnp.bfloat16, QUICK), (np.float16, xcm.Options(starts=2))]
)
def test_rows_in_half_precision(dtype, options):
    x = (WIDE * 1000).astype(dtype)  # Their squares are far beyond float16.
    clusters = cluster(x, 60, options=options)
    assert clusters.centers.dtype == np.float32
    assert same_partition(clusters.labels, GROUPS)
    assert_consistent(clusters, x)


@pytest.mark.parametrize(("k", "metric"), [(16_384, "cosine"), (8, "euclidean")])
def test_memory_has_no_float32_copy_and_nothing_of_k_squared(k, metric):
    """It compiles as `fit` does, since a GPU otherwise spends minutes on trying kernels."""
    x = jax.ShapeDtypeStruct((16_000_000, 128), jnp.bfloat16)
    fit = jax.jit(
        lambda x: xcm.fit(KEY, x, k, metric=metric, options=xcm.Options(starts=2, stages=1))
    )
    held = (
        fit.lower(x)
        .compile(tuning.options(tuning.CLUSTERS, device.platform()))
        .memory_analysis()
        .temp_size_in_bytes
    )
    assert held < 1.7 * 2 * x.size


@pytest.mark.usefixtures("optimized")
def test_more_rows_in_a_cluster_than_float32_can_count():
    x = np.repeat(np.float32([0.1, 0.3, 5000]), [2**24, 2**20, 3])
    clusters = xcm.fit(KEY, x, 2, options=xcm.Options.quick(rounds=1))
    big, own = int(np.argmax(clusters.sizes)), x[:-3].astype(float)
    assert sorted(clusters.sizes.tolist()) == [3, 2**24 + 2**20]
    np.testing.assert_allclose(clusters.centers[big, 0], own.mean(), rtol=2e-7)
    np.testing.assert_allclose(clusters.inertia, len(own) * own.var(), rtol=1e-6)


def test_many_problems_under_vmap():
    parts = np.stack(np.split(WIDE, 2, axis=1))
    batch = jax.vmap(lambda x: xcm.fit(KEY, x, 60, options=xcm.Options.quick(rounds=12)))(parts)
    for index, x in enumerate(parts):
        assert same_partition(batch.labels[index], GROUPS)
        assert_consistent(jax.tree.map(lambda a, i=index: a[i], batch), x)


@pytest.mark.parametrize("how", ["devices", "stream", "every step split"])
def test_split_rows_and_streams(how):
    x = (WIDE * np.arange(1, 1501)[:, None]).astype(jnp.bfloat16)
    options = xcm.Options.quick(
        sketch=how != "every step split", stages=int(how == "every step split")
    )
    source = distributed.Stream(x, batch=400) if how == "stream" else x
    found = distributed.cluster(
        KEY, source, 60, metric="cosine", options=options, devices=jax.devices()[:2]
    )
    assert same_partition(found.labels, GROUPS)
    own = normalize(x.astype(float)) - np.array(found.centers)[np.array(found.labels)]
    np.testing.assert_allclose(found.inertia, np.sum(own**2), rtol=1e-5)


def test_a_watched_fit_is_the_same_and_can_be_stopped(capsys):
    heard, whole = [], cluster(UNIFORM, options=QUICK)
    watched = cluster(UNIFORM, options=QUICK, progress=lambda *both: heard.append(both))
    np.testing.assert_allclose(watched.centers, whole.centers)
    assert heard[0][0] == 1
    assert heard[-1][0] > whole.rounds
    assert heard[-1][1] == pytest.approx(float(whole.inertia), rel=1e-3)
    stopped = cluster(UNIFORM, options=QUICK, progress=lambda *_: True)
    assert (stopped.status, stopped.rounds) == (Status.INTERRUPTED, 1)
    assert_consistent(stopped, UNIFORM)
    cluster(UNIFORM, options=QUICK, progress=True)
    assert "on all rows, sum of squares" in capsys.readouterr().err
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(lambda x: xcm.fit(KEY, x, 4, progress=True))(X)
