"""Training, against least squares on blocks that NumPy cuts out."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbrnn import Status, upscale
from jbrnn.upscale import segment_products
from tests.cases import compilations, rmse
from tests.distributed.shared import assert_same, devices
from tests.pictures import TRAINING, doubled, examples, filters, resized, scene


@pytest.mark.parametrize("rows", [1, 5000])
def test_each_labels_products_are_added_up(rows):
    rng = np.random.default_rng(0)
    values, labels = rng.normal(size=(rows, 3)), np.minimum(rng.geometric(0.02, rows), 300) - 1
    expected = np.ones((300, 3, 3))
    np.add.at(expected, labels, values[:, :, None] * values[:, None])
    sums, counts = jax.jit(segment_products.add_products)(
        np.ones((299, 3, 3)), values, labels.astype("i4")
    )
    np.testing.assert_allclose(sums, expected[:299], atol=1e-11)
    np.testing.assert_array_equal(counts, np.bincount(labels, minlength=300)[:299])


@pytest.mark.parametrize("window", [None, 5])
def test_without_shrinkage_each_class_has_its_least_squares_filters(window):
    classes, taps, targets = examples(TRAINING, window)
    fitted = upscale.fit(TRAINING, window=window, shrinkage=0)
    np.testing.assert_array_equal(fitted.counts, counts := np.bincount(classes, minlength=4096))
    weights = np.asarray(fitted.weights)
    for label in np.argsort(-counts)[:60]:
        rows = np.flatnonzero(classes == label)
        expected = np.linalg.lstsq(taps[rows], targets[rows])[0]
        np.testing.assert_allclose(weights[label], expected, atol=1e-6)


def test_shrinkage_is_that_many_average_blocks_that_the_global_filter_fits():
    classes, taps, targets = examples(TRAINING)
    single = np.asarray(upscale.fit(TRAINING, shrinkage=np.inf).weights)
    assert (single == single[0]).all()
    assert rmse(taps @ single[0], taps @ np.linalg.lstsq(taps, targets)[0]) < 0.05

    weights, counts = np.asarray(filters().weights), np.asarray(filters().counts)
    made_up = taps * np.sqrt(float(filters().shrinkage) / len(taps))
    for label in np.argsort(-counts)[[0, 30, 300, 4095]]:
        x = np.vstack([taps[classes == label], made_up])
        y = np.vstack([targets[classes == label], made_up @ single[0]])
        assert rmse(taps @ weights[label], taps @ np.linalg.lstsq(x, y)[0]) < 0.05
    outputs = np.einsum("nt,nto->no", taps, weights[classes])
    np.testing.assert_allclose(filters().rmse, rmse(outputs, targets))


def test_the_learned_shrinkage_does_best_on_a_new_image():
    truth = scene(9, 200, 200)
    small, learned = resized(truth, 100, 100), float(filters().shrinkage)
    others = (upscale.fit(TRAINING, shrinkage=s) for s in (0, learned / 30, learned * 30, np.inf))
    ours, *theirs = (rmse(doubled(f.weights, small), truth) for f in (filters(), *others))
    assert ours < min(theirs) < rmse(resized(small, 200, 200), truth)
    assert filters().status == Status.CONVERGED


@pytest.mark.usefixtures("programs_stay")
def test_any_number_of_images_of_any_size_share_programs_and_are_not_kept():
    seen, most = [], 0

    def images():
        nonlocal most
        for i in range(80):
            most = max(most, sum(each() is not None for each in seen))
            seen.append(weakref.ref(image := scene(i, 2 + i, 9)))
            yield image

    upscale.fit(TRAINING)
    with compilations() as compiled, jax.transfer_guard("disallow"):
        fitted = upscale.fit(images())
    assert not compiled
    assert most <= 3
    assert np.sum(fitted.counts) == 16 * 4 * sum((2 + i) // 2 for i in range(80))


def test_colour_counts_by_its_luminance_and_transparent_pixels_do_not_count():
    colour = np.dstack([scene(seed) for seed in range(3)])
    expected = upscale.fit(colour @ [0.299, 0.587, 0.114])
    hidden = np.dstack([scene(5), np.zeros((96, 80))])
    opaque = np.dstack([colour, np.ones((96, 80))])
    assert_same(upscale.fit([hidden, opaque, np.zeros((1, 7))]), expected, 1e-6)
    whole = scene(0).astype("u1")
    deep, shallow = (upscale.fit(a, shrinkage=50) for a in (whole * np.uint16(257), whole))
    np.testing.assert_allclose(deep.rmse, shallow.rmse)


def test_images_on_several_devices_give_the_filters_of_all():
    stack = np.stack([scene(seed, 41, 70) for seed in range(4)])
    mesh, spec = jax.sharding.Mesh(devices(2), "images"), jax.sharding.PartitionSpec
    fit = jax.shard_map(
        lambda part: upscale.fit(part, axis_name="images"),
        mesh=mesh,
        in_specs=spec("images"),
        out_specs=spec(),
    )
    assert_same(jax.jit(fit)(stack), upscale.fit(stack), 1e-6)


def test_float32_is_as_good_and_bad_pixels_on_the_device_end_in_a_status():
    with jax.enable_x64(False):
        images = [jnp.asarray(image) for image in TRAINING]
        fitted = upscale.fit(images)
        broken = upscale.fit([images[0].at[7, 7].set(jnp.nan), *images[1:]])
    assert fitted.weights.dtype == "float32"
    np.testing.assert_allclose(fitted.rmse, filters().rmse, 1e-3)
    np.testing.assert_allclose(fitted.weights, filters().weights, atol=0.02)
    assert broken.status == Status.NONFINITE_INPUT


def test_flat_images_leave_bilinear_interpolation():
    fitted, small = upscale.fit([np.full((9, 9), 7)]), np.array([[0.0, 100.0]])
    assert fitted.status == Status.NO_DETAIL
    np.testing.assert_allclose(doubled(fitted.weights, small), [[0, 25, 75, 100]] * 2)


@pytest.mark.parametrize(
    ("images", "settings", "message"),
    [
        ([], {}, "at least 2 x 2"),
        ([np.zeros((1, 5))], {}, "at least 2 x 2"),
        (["a.png"], {}, r"images\[0\] must be an array, not a path"),
        ("photos", {}, "not a path"),
        ([scene(0), np.zeros(5)], {}, r"images\[1\] must have shape"),
        ([np.zeros((3, 8, 8))], {}, "1 to 4 channels"),
        ([np.full((4, 4), np.nan)], {}, r"images\[0\]"),
        (TRAINING, {"window": 4}, "window must be"),
        (TRAINING, {"shrinkage": -1}, "shrinkage must be"),
    ],
)
def test_bad_input_is_refused(images, settings, message):
    with pytest.raises(ValueError, match=message):
        upscale.fit(images, **settings)
