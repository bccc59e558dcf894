"""Filters trained on 20 images of T91: their scores on Set5, their speed, and a picture."""

import argparse
import functools
import pathlib
from collections.abc import Callable

import jax
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from experiments import data, harness, timing
from jbrnn import upscale

X64 = False
ABLATIONS = {"One filter": {"shrinkage": np.inf}, "4 x 3, not shrunk": {"shrinkage": 0}}
WINDOWS = {"4 x 3": {}} | {f"{side} x {side}": {"window": side} for side in (5, 7)}


def luma(image: np.ndarray) -> np.ndarray:
    """BT.601's, in 8 bits from 16 to 235."""
    return np.round(16 + image @ np.array([65.481, 128.553, 24.966]) / 255).astype(np.float32)


def bicubic(small: np.ndarray) -> np.ndarray:
    """Pillow's, which shares no code with jbrnn."""
    size = 2 * small.shape[1], 2 * small.shape[0]
    return np.asarray(Image.fromarray(small).resize(size, Image.Resampling.BICUBIC))


def psnr(found: np.ndarray, truth: np.ndarray) -> float:
    """After rounding to 8 bits, and without a border of 2 pixels."""
    errors = (np.round(found).clip(0, 255).astype(float) - truth)[2:-2, 2:-2]
    return 10 * np.log10(255**2 / np.mean(errors**2))


def score(double: Callable, images: list[np.ndarray], dtype: str = "float32") -> float:
    """The mean PSNR. With uint8, the small images are rounded too."""
    truths = [luma(image).astype(dtype) for image in images]
    return np.mean([psnr(np.asarray(double(np.asarray(upscale.halve(a)))), a) for a in truths])


def images(run: harness.Run, name: str) -> list[np.ndarray]:
    return [drawing()] if run.quick else data.images(name)


def accuracy(run: harness.Run) -> None:
    set5 = images(run, "set5")

    def record(name: str, double: Callable, **details: object) -> None:
        found = {"Set5, dB": score(double, set5), "From 8 bits": score(double, set5, "uint8")}
        run.record(
            "Scores", {"Filters": name, "Shrinkage": None, "Averaged": None} | details | found
        )

    record("Bicubic", bicubic)
    for name, settings in run.some((WINDOWS | ABLATIONS).items()):
        filters = upscale.fit(images(run, "t91"), **settings)
        for average in run.some([False, True]):
            double = functools.partial(upscale.apply, filters, average=average)
            record(name, double, Shrinkage=filters.shrinkage, Averaged=average)


def speed(run: harness.Run) -> None:
    """The 1080p frame is a mosaic of Set5, on the device. Each call is waited for."""
    strip = np.hstack([image[:256] for image in images(run, "set5")])
    colour = run.size(np.tile(strip, (5, 2, 1))[:1080, :1920], strip[::2, ::2])
    frames = {
        "float32, ms": (luma(colour), False),
        "uint8": (luma(colour).astype("u1"), False),
        "Averaged": (luma(colour), True),
        "RGB uint8": (colour, False),
    }
    for name, settings in run.some(WINDOWS.items()):
        trained = timing.warm(functools.partial(upscale.fit, images(run, "t91"), **settings))
        row = {"Filters": name, "Training, s": trained.seconds, "Compile, s": trained.compiling}
        for title, (frame, average) in run.some(frames.items()):
            given = trained.result, jax.device_put(frame)
            call = functools.partial(upscale.apply, *given, average=average)
            row[title] = (
                1000 * timing.warm(call, 5 if jax.default_backend() == "cpu" else 200).seconds
            )
        run.record("Times", row)


@functools.cache
def drawing() -> np.ndarray:
    """Lettering, spokes and a shaded knot, drawn large and reduced so that its edges are smooth."""
    figure = Figure(figsize=(6.4, 6.4), dpi=100, facecolor="#e6dcc8")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-1, 1), ylim=(-1, 1))
    axes.set_axis_off()
    for angle in np.linspace(0, 2 * np.pi, 18, endpoint=False):
        corners = 0.42 + 0.35j + 0.54 * np.r_[0, np.exp(1j * (angle + np.array([0, np.pi / 18])))]
        axes.fill(corners.real, corners.imag, color="#28425c", linewidth=0)
    turn = np.linspace(0, 2 * np.pi, 3000)
    knot = -0.5 + 0.35j + 0.13 * (np.exp(1j * turn) + 2 * np.exp(-2j * turn))
    axes.scatter(knot.real, knot.imag, 180, np.sin(3 * turn), cmap="inferno", vmin=-2, vmax=2)
    axes.text(0, -0.58, "jbrnn 2x", ha="center", size=84, family="serif", color="#7a2020")
    axes.text(0, -0.88, "4,096 classes", ha="center", size=48, style="italic", color="#222222")
    (canvas := FigureCanvasAgg(figure)).draw()
    return np.asarray(Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3]).reduce(4))


def picture(run: harness.Run, path: pathlib.Path) -> None:
    truth, filters = drawing(), upscale.fit(images(run, "t91"), window=7)
    small = np.asarray(upscale.halve(truth))
    doubled = {"Bicubic": bicubic(small), "jbrnn": upscale.apply(filters, small, average=True)}
    panels = {f"{name}: {psnr(np.asarray(a), truth):.1f} dB": a for name, a in doubled.items()}
    figure = Figure(figsize=(13.2, 3.6), dpi=100)
    for i, (title, image) in enumerate(({"Before": small} | panels | {"Original": truth}).items()):
        times = 320 // len(image)
        figure.figimage(np.repeat(np.repeat(image, times, 0), times, 1), 5 + 330 * i, 5)
        figure.text((i + 0.5) / 4, 0.93, title, ha="center", size=13)
    figure.savefig(path)


PARTS = {"speed": speed, "accuracy": accuracy}  # Speed first, to see the compilations.


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--parts", PARTS)
    parser.add_argument("--picture", type=pathlib.Path, help="where to draw before and after")


def measure(run: harness.Run) -> None:
    for name in run.flags.parts:
        PARTS[name](run)
    if run.flags.picture:
        picture(run, run.flags.picture)


if __name__ == "__main__":
    harness.main("upscaling")
