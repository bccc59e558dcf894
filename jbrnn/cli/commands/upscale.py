"""`jbrnn upscale`"""

import pathlib
import warnings
from typing import Annotated

import jax
import numpy as np
import typer

import jbrnn
from jbrnn import Status, upscale
from jbrnn.cli import flags, images, report, writing
from jbrnn.cli.flags import File, flag

app = typer.Typer()

Paths = Annotated[
    list[pathlib.Path], typer.Argument(metavar="IMAGES...", help="Image files, or folders of them.")
]


@app.callback()
def root(context: typer.Context) -> None:
    """Double images' height and width, by filters learned from other images."""
    context.with_resource(jax.enable_x64(False))  # Pixels have 16 bits at most.


@app.command()
def train(
    paths: Paths,
    *,
    out: Annotated[pathlib.Path, flag("Save the filters, to a .npz.", metavar="FILE")],
    window: Annotated[
        int | None,
        flag("Square filters of side 3, 5 or 7 in place of 4 x 3.", metavar="N"),
    ] = None,
    shrinkage: Annotated[
        float | None,
        flag(
            "The shrinkage towards the global filter, if it is not to be learned.", metavar="BLOCKS"
        ),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Learn filters from sharp, large images.

    \b
    jbrnn upscale train photos --window 5 --out filters.npz
    """
    files, told = images.find(paths), report.Report()
    writing.check({"--out": (out, writing.MODELS)}, files)
    pixels = (images.read(file).pixels for file in files)
    filters = upscale.fit(pixels, window=window, shrinkage=shrinkage)
    jbrnn.save(out, filters)
    status, counts = Status(int(filters.status)), np.array(filters.counts, float)
    blocks, classes = round(counts.sum() / 16), int((counts > 0).sum())
    shape = f"{window} x {window}" if window else "4 x 3"
    told.add(
        f"{shape} filters from {len(files):,} image{'s' * (len(files) > 1)}\n"
        f"  blocks           {blocks:,}, in {classes:,} of {len(counts):,} classes\n"
        f"  shrinkage        {float(filters.shrinkage):,.0f} blocks\n"
        f"  training RMSE    {float(filters.rmse):.3f} of 255",
        status=report.statuses(status),
        images=len(files),
        blocks=blocks,
        classes=classes,
        window=window,
        shrinkage=float(filters.shrinkage),
        rmse=float(filters.rmse),
    )
    if status != Status.CONVERGED:
        told.add(status.advice)
    told.wrote(filters=out)
    typer.echo(told.text(as_json))


@app.command()
def apply(
    filters: Annotated[pathlib.Path, typer.Argument(help="What upscale train wrote.")],
    paths: Paths,
    *,
    out: Annotated[
        File,
        flag("An image file, or a folder. By default, NAME-2x beside each input.", metavar="PATH"),
    ] = None,
    average: Annotated[
        bool, flag("Average over four turns: slower and more accurate.", "--average")
    ] = False,
    overwrite: Annotated[
        bool, flag("Replace NAME-2x files that exist and are not inputs.", "--overwrite")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Double images with saved filters.

    \b
    jbrnn upscale apply filters.npz small.png --out large.png
    """
    if not isinstance(found := jbrnn.load(filters, dtype="float32"), upscale.Filters):
        raise ValueError(
            f"{filters} holds a {type(found).__name__}, not what upscale train writes."
        )
    files, told = images.find(paths), report.Report()
    targets = _targets(files, out, filters, overwrite)
    for file, target in targets.items():
        small = images.read(file)
        large = np.asarray(upscale.apply(found, small.pixels, average=average))
        dpi = small.dpi and (2 * small.dpi[0], 2 * small.dpi[1])
        images.write(target, images.Picture(large, small.profile, dpi))
        if not as_json:
            typer.echo(f"Wrote {target}, {large.shape[1]:,} x {large.shape[0]:,} pixels")
    if as_json:
        told.add(files={str(file): str(target) for file, target in targets.items()})
        typer.echo(told.text(as_json))


def _targets(
    files: list[pathlib.Path], out: File, filters: pathlib.Path, overwrite: bool
) -> dict[pathlib.Path, pathlib.Path]:
    """Where each image goes. Whatever would stop the job halfway is refused here."""
    named = out is not None and bool(out.suffix) and not out.is_dir()
    if named and len(files) > 1:
        raise ValueError(f"--out: {out} must be a folder, as there are {len(files):,} images.")
    targets = {file: out if out and named else _beside(file, out) for file in files}
    made = out is not None and not named and not out.exists()
    if out and not named:
        out.mkdir(exist_ok=True)
    try:
        _check(targets, filters, may_replace=named or overwrite)
    except BaseException:
        if out and made:
            out.rmdir()
        raise
    return targets


def _check(
    targets: dict[pathlib.Path, pathlib.Path], filters: pathlib.Path, *, may_replace: bool
) -> None:
    outputs = {f"the result of {f}": (path, tuple(images.WRITTEN)) for f, path in targets.items()}
    writing.check(outputs, [filters, *targets], remedy="Pass another file or folder as --out.")
    for file, target in targets.items():
        images.check_doubled(target, file)
        if target.exists() and not may_replace:
            raise ValueError(f"{target} exists. Pass --overwrite, or another folder as --out.")
    if len(targets) > 1:  # Last, because only decoding finds a file that is cut short.
        with warnings.catch_warnings(action="ignore"):
            for file in targets:
                images.read(file)


def _beside(file: pathlib.Path, folder: File) -> pathlib.Path:
    ending = file.suffix if file.suffix.lower() in images.WRITTEN else ".png"
    return (folder or file.parent) / f"{file.stem}-2x{ending}"
