"""Image files, through Pillow."""

import contextlib
import os
import pathlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin

from jbrnn.runtime import atomic, blame

MOST_PIXELS = 64_000_000


class Format(NamedTuple):
    name: str
    endings: tuple[str, ...]
    side: int  # The longest that it holds.
    alpha: bool = True
    deep: bool = False  # Whether it holds 16-bit grey.
    settings: tuple[tuple[str, Any], ...] = ()


FORMATS = (
    Format("PNG", (".png",), 2**31 - 1, deep=True),
    Format("JPEG", (".jpg", ".jpeg"), 65500, False, settings=(("quality", 95), ("subsampling", 0))),
    Format("TIFF", (".tif", ".tiff"), 2**31 - 1, deep=True),
    Format("WEBP", (".webp",), 16383, settings=(("lossless", True), ("exact", True))),
    Format("BMP", (".bmp",), 2**31 - 1, False),
)
WRITTEN = {ending: kind for kind in FORMATS for ending in kind.endings}
READ = (*WRITTEN, ".gif", ".pgm", ".ppm")

_DECODERS = (*(kind.name for kind in FORMATS), "GIF", "PPM")  # Some of the others run programs.

# Pillow opens a 16-bit TIFF in which white is zero only if it is little-endian.
TiffImagePlugin.OPEN_INFO.setdefault((b"MM", 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


class Picture(NamedTuple):
    pixels: np.ndarray  # Upright: uint8 with 1 to 4 channels, or uint16 grey.
    profile: bytes | None
    dpi: tuple[float, float] | None


def find(paths: Iterable[pathlib.Path]) -> list[pathlib.Path]:
    """The files, with each folder replaced by the images in it. Each one's header is checked."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        inside = sorted(p for p in path.iterdir() if p.is_file() and not p.name.startswith("."))
        images = [p for p in inside if p.suffix.lower() in READ]
        if not images:
            raise ValueError(f"{path} holds no file that ends in {', '.join(READ)}.")
        files += images
    files = list({os.path.realpath(file): file for file in files}.values())
    for file in files:
        with _opened(file):
            pass
    return files


def read(path: pathlib.Path) -> Picture:
    with _opened(path) as image:
        several = getattr(image, "is_animated", False) and image.format != "MPO"
        rounded = image.mode in ("RGB", "RGBA") and any(map(_is_deep, image.tile))
        inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
        info = image.info
        dpi = _dpi(image)
        upright = ImageOps.exif_transpose(image)
        mode = _mode(upright)
        pixels = np.asarray(upright.convert(mode) if mode else upright)
    if not mode:
        if pixels.dtype.kind == "f" or pixels.min() < 0 or pixels.max() > 65535:
            raise ValueError(f"{path} has 32-bit pixels. Convert it to 8 or 16 bits.")
        pixels = pixels.astype(np.uint16)
        pixels = 65535 - pixels if inverted else pixels  # Pillow does this for 8 bits alone.
    foreign = image.mode in ("CMYK", "LAB")
    for happened, note in (
        (several, "has several frames, and only the first is used"),
        (rounded, "has 16-bit channels, which are read as 8 bits"),
        (foreign, f"is converted from {image.mode} to RGB"),
    ):
        if happened:
            warnings.warn(f"{path} {note}.", stacklevel=1)
    return Picture(pixels, None if foreign else info.get("icc_profile"), dpi)


def check_doubled(path: pathlib.Path, source: pathlib.Path) -> None:
    """Refuses a format that would lose some of the doubled image."""
    kind = WRITTEN[path.suffix.lower()]
    with _opened(source) as image:
        mode = _mode(image)
        side = 2 * max(image.size)
    for lost, what in (
        (mode.endswith("A") and not kind.alpha, "an alpha channel"),
        (not mode and not kind.deep, "16 bits"),
        (side > kind.side, f"a side of {side:,} pixels"),
    ):
        if lost:
            raise ValueError(f"{path}: {kind.name} cannot hold {what}. Write {source} to a .png.")


def write(path: pathlib.Path, picture: Picture) -> None:
    kind = WRITTEN[path.suffix.lower()]
    kept = {"icc_profile": picture.profile, "dpi": picture.dpi}
    settings = dict(kind.settings) | {name: value for name, value in kept.items() if value}
    with atomic.writing(path) as stream:
        Image.fromarray(picture.pixels).save(stream, kind.name, **settings)


def _is_deep(tile: Any) -> bool:
    """Whether the file has more than 8 bits a channel. A PPM says so by its largest value."""
    if tile.codec_name.startswith("ppm"):
        return tile.args[1] > 255
    return ";16" in str(tile.args)


def _dpi(image: Image.Image) -> tuple[float, float] | None:
    """Of the upright image. Pillow gives 1 for a TIFF that has none."""
    across, down = map(float, image.info.get("dpi", (0, 0)))
    if not (1 < across < 1e6 and 1 < down < 1e6):
        return None
    sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (down, across) if sideways else (across, down)


def _mode(image: Image.Image) -> str:
    """The 8-bit mode that holds an image, or none for one of more bits."""
    if image.mode[0] in "IF":
        return ""
    grey = image.mode in ("1", "L", "LA")
    return ("L" if grey else "RGB") + "A" * image.has_transparency_data


@contextlib.contextmanager
def _opened(path: pathlib.Path) -> Iterator[ImageFile.ImageFile]:
    """Opens an image. A fault of its own in the block comes out as a ValueError that names it."""
    with open(path, "rb") as stream, warnings.catch_warnings(action="ignore"):
        try:
            image = Image.open(stream, formats=_DECODERS)
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
        except Image.DecompressionBombError:
            raise ValueError(
                f"{path} has over {MOST_PIXELS // 10**6} million pixels. Cut it into parts."
            ) from None
        except Image.UnidentifiedImageError:
            raise ValueError(
                f"{path} is damaged, or is not an image in any of {', '.join(_DECODERS)}."
            ) from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            if blame.is_the_systems(error) or blame.is_a_wrong_call(error):
                raise
            raise ValueError(f"{path} is cut short or damaged ({error}).") from None
