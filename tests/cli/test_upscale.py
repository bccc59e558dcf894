"""`jbrnn upscale`, on files that Pillow writes and reads."""

import os
import pathlib
import struct

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image

import jbrnn
from jbrnn import upscale
from jbrnn.cli import images
from tests.pictures import TRAINING, doubled, filters, scene
from tests.storage.samples import FOLDER

GREY = scene(7, 9, 11).astype("u1")
RGBA = np.dstack([scene(seed, 9, 11) for seed in range(4)]).astype("u1")


@pytest.fixture
def saved(run):
    jbrnn.save("f.npz", filters())
    Image.fromarray(GREY).save("grey.png")
    Image.fromarray(RGBA).save("rgba.png")


def read(path):
    with Image.open(path) as image:
        return np.asarray(image)


def test_training_on_a_folder_is_the_librarys(run):
    os.mkdir("photos")
    pathlib.Path("photos/notes.txt").write_text("no image")
    for i, image in enumerate(pixels := [a.astype("u1") for a in TRAINING]):
        Image.fromarray(image).save(f"photos/{i}.{['png', 'BMP', 'tif'][i]}")
    told = run("upscale train photos photos/0.png --out f.npz --json").json
    assert (told["images"], told["blocks"]) == (3, 48 * 40 + 35 * 66 + 3 * 2)
    with jax.enable_x64(False):
        np.testing.assert_array_equal(jbrnn.load("f.npz").weights, upscale.fit(pixels).weights)


@pytest.mark.usefixtures("saved")
def test_each_image_keeps_its_channels_depth_and_way_up(run):
    Image.fromarray(GREY * np.uint16(257)).save("deep.tif")
    Image.fromarray(RGBA).quantize().save("palette.png")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(GREY)).save("turned.png", exif=exif, dpi=(50, 100))
    told = run("upscale apply f.npz grey.png rgba.png deep.tif palette.png turned.png --json").json
    assert told["files"]["deep.tif"] == "deep-2x.tif"
    expected = doubled(filters().weights, GREY.astype(float))
    np.testing.assert_allclose(read("grey-2x.png"), expected, atol=0.51)
    np.testing.assert_allclose(read("deep-2x.tif"), 257 * expected, atol=0.6)
    np.testing.assert_array_equal(read("turned-2x.png"), read("grey-2x.png"))
    alpha = doubled(filters().weights, RGBA[..., 3].astype(float))
    np.testing.assert_allclose(read("rgba-2x.png")[..., 3], alpha, atol=0.51)
    assert read("palette-2x.png").shape == (18, 22, 4)
    with Image.open("turned-2x.png") as turned, Image.open("deep-2x.tif") as deep:
        np.testing.assert_allclose(turned.info["dpi"], (200, 100), atol=0.1)
        assert ExifTags.Base.XResolution not in deep.tag_v2


@pytest.mark.usefixtures("saved")
def test_a_new_folder_is_made_and_only_overwrite_replaces_what_is_in_it(run):
    assert run("upscale apply f.npz . --out new").status == 0
    pathlib.Path("new/grey-2x.png").write_text("mine")
    assert "Pass --overwrite" in run("upscale apply f.npz . --out new").err
    assert pathlib.Path("new/grey-2x.png").read_text() == "mine"
    assert run("upscale apply f.npz . --out new --overwrite").status == 0
    assert read("new/grey-2x.png").shape == (18, 22)


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("apply f.npz grey.png --out grey.png", "is also an input"),
        ("apply f.npz grey.png --out link.png", "is also an input"),
        ("apply f.npz rgba.png rgba-2x.png --overwrite", "is also an input"),
        ("apply f.npz grey.png rgba.png --out one.png", "must be a folder"),
        ("apply f.npz rgba.png --out a.jpg", "cannot hold an alpha channel"),
        ("apply f.npz grey.png --out a.txt", "must end in"),
        ("apply f.npz grey.png text.png", "text.png is damaged, or is not an image"),
        ("apply f.npz grey.png cut.png", "cut.png is cut short"),
        ("apply f.npz grey.png cut.png --out new", "cut.png is cut short"),
        ("apply f.npz absent.png", "absent.png"),
        ("apply f.npz grey.png huge.png", "huge.png has over"),
        ("apply grey.png grey.png", "not a file that jbrnn.save wrote"),
        ("apply model.npz grey.png", "holds a Model"),
        ("train grey.png --out grey.png", "is also an input"),
        ("train grey.png cut.png --out f.npz", "cut.png is cut short"),
        ("train empty --out f.npz", "holds no file"),
        ("train grey.png --window 4 --out f.npz", "window must be"),
    ],
)
def test_a_refusal_is_one_line_and_changes_no_file(run, line, message, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in pathlib.Path().glob("*.*")}

    monkeypatch.setattr(images, "MOST_PIXELS", 10_000)
    Image.new("1", (101, 100)).save("huge.png")
    Image.new("L", (2, 2)).save("rgba-2x.png")
    pathlib.Path("text.png").write_text("no image")
    pathlib.Path("cut.png").write_bytes(pathlib.Path("rgba.png").read_bytes()[:-100])
    pathlib.Path("model.npz").symlink_to(FOLDER / "format1" / "primal.npz")
    os.link("grey.png", "link.png")
    os.mkdir("empty")
    before, outcome = files(), run(f"upscale {line}")
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert message in outcome.err
    assert files() == before
    assert not os.path.exists("new")


@pytest.mark.parametrize("order", "<>")
def test_a_deep_tiff_in_which_white_is_zero(tmp_path, order):
    pixels = GREY * np.uint16(257)
    Image.fromarray((65535 - pixels).astype(f"{order}u2")).save(path := tmp_path / "a.tif")
    black, white = (struct.pack(f"{order}HHIH", 262, 3, 1, zero) for zero in (1, 0))
    path.write_bytes(path.read_bytes().replace(black, white))
    np.testing.assert_array_equal(images.read(path).pixels, pixels)


def test_deep_ppm_and_pgm(tmp_path):
    for name, kind, pixels in (("a.pgm", 5, GREY), ("a.ppm", 6, RGBA[..., :3])):
        deep = (pixels * np.uint16(257)).astype(">u2")
        (tmp_path / name).write_bytes(b"P%d 11 9 65535\n" % kind + deep.tobytes())
    np.testing.assert_array_equal(images.read(tmp_path / "a.pgm").pixels, GREY * np.uint16(257))
    with pytest.warns(UserWarning, match="16"):
        np.testing.assert_array_equal(images.read(tmp_path / "a.ppm").pixels, RGBA[..., :3])
