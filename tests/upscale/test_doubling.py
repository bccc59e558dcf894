"""Doubling, against the table look-up in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from jbrnn import upscale
from jbrnn.runtime import device
from tests.pictures import doubled, filters, resized, scene

SMALL = scene(7, 9, 11)
COLOUR = np.dstack([scene(seed, 9, 11) for seed in range(3)])


@pytest.mark.parametrize(
    ("shape", "window"), [((1, 1), None), ((2, 1), 5), ((9, 11), None), ((67, 131), 5)]
)
def test_each_pixel_gets_its_classs_filters(shape, window):
    small = scene(3, 67, 131)[: shape[0], : shape[1]]
    given = filters()
    if window is not None:  # Any weights show the look-up, and these need no training.
        weights = np.random.default_rng(0).normal(0, 0.05, (4096, window**2 - 1, 4))
        given = dataclasses.replace(given, weights=jax.device_put(weights), window=window)
    with jax.transfer_guard("disallow"):
        large = upscale.apply(given, small)
    np.testing.assert_allclose(large, doubled(given.weights, small, window))


def test_colours_share_the_class_of_their_luminance_and_bytes_stay_bytes():
    image = np.random.default_rng(0).integers(0, 256, (9, 11, 3), "u1")
    planes, luminance = np.moveaxis(image.astype(float), 2, 0), image @ [299.0, 587, 114]
    expected = np.dstack([doubled(filters().weights, a, luminance=luminance) for a in planes])
    large = upscale.apply(filters(), Image.fromarray(image))
    assert (expected.min(), expected.max()) == (0, 255)
    np.testing.assert_array_equal(large, expected.round().astype("u1"), strict=True)


def test_alpha_is_doubled_and_hidden_colours_do_not_show():
    alpha = np.where(np.arange(11) < 5, 255.0, 0) * np.ones((9, 1))
    red = np.where(alpha[..., None] > 0, [200.0, 10, 10], COLOUR)
    large = np.asarray(upscale.apply(filters(), np.dstack([red, alpha])))
    np.testing.assert_allclose(large[..., 3], doubled(filters().weights, alpha))
    assert (large[:, :6, 3] == 255).all()
    assert (large[:, 12:, 3] == 0).all()
    np.testing.assert_allclose(large[large[..., 3] > 0][:, :3] - [200, 10, 10], 0, atol=1e-9)


def test_floats_from_0_to_1_and_big_endian_16_bits_keep_their_range():
    edge = np.where(np.median(SMALL) < SMALL, 255.0, 1 + SMALL / 1000)
    expected = doubled(filters().weights, edge)
    np.testing.assert_allclose(upscale.apply(filters(), edge / 255), expected / 255)
    deep = Image.frombytes("I;16B", (11, 9), np.round(257 * SMALL).astype(">u2").tobytes())
    expected = doubled(filters().weights, np.round(257 * SMALL) / 257)
    np.testing.assert_allclose(upscale.apply(filters(), deep), 257 * expected, atol=0.51)


def test_averaging_is_over_the_four_rotations():
    rotations = [np.rot90(doubled(filters().weights, np.rot90(SMALL, i)), -i) for i in range(4)]
    np.testing.assert_allclose(upscale.apply(filters(), SMALL, average=True), np.mean(rotations, 0))


def test_jit_vmap_and_grad():
    def total(image):
        return jnp.sum(upscale.apply(trained, image) ** 2)

    trained, images, step = filters(), np.moveaxis(COLOUR, 2, 0), 1e-7 * SMALL
    values, gradients = jax.device_get(jax.jit(jax.vmap(jax.value_and_grad(total)))(images))
    for image, value, gradient in zip(images, values, gradients, strict=True):
        before, after = (np.sum(doubled(filters().weights, a) ** 2) for a in (image, image + step))
        np.testing.assert_allclose([value, np.vdot(gradient, step)], [before, after - before], 1e-5)


def test_halving_is_pillows_bicubic():
    large = scene(0, 41, 30)
    halved, expected = np.asarray(upscale.halve(large)), resized(large[:40], 20, 15)
    np.testing.assert_allclose(halved[2:-2, 2:-2], expected[2:-2, 2:-2], 1e-6)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((0, 4)), "at least one pixel"),
        (np.zeros((4, 4, 5)), "1 to 4 channels"),
        (np.full((4, 4), np.inf), "row 0, column 0"),
        (Image.new("P", (4, 4)), "has mode P"),
        (np.zeros((2000, 2000), "u1"), "parts that overlap"),
    ],
)
def test_bad_images_are_refused(image, message, monkeypatch):
    trained = filters()
    monkeypatch.setattr(device, "memory", lambda: 10**8)
    with pytest.raises(ValueError, match=message):
        upscale.apply(trained, image)
    with pytest.raises(ValueError, match="filters must be"):
        upscale.apply(image, trained)
