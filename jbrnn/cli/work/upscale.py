"""`jbrnn upscale`"""

import pathlib
import warnings

import jax
import numpy as np
import typer

import jbrnn
from jbrnn import Status, upscale
from jbrnn.cli import checks, images
from jbrnn.cli.commands.upscale import Apply, Train
from jbrnn.cli.flags import File
from jbrnn.cli.report import Report, statuses
from jbrnn.tables.messages import described


# Pixels have 16 bits at most.
@jax.enable_x64(False)
def train(args: Train) -> None:
    files = images.find(args.paths)
    report = Report()
    checks.outputs({"--out": (args.out, checks.MODELS)}, files)
    pixels = (images.read(file).pixels for file in files)
    filters = upscale.fit(pixels, window=args.window, shrinkage=args.shrinkage)
    jbrnn.save(args.out, filters)
    status = Status(int(filters.status))
    counts = np.array(filters.counts, float)
    blocks = round(counts.sum() / 16)  # Each has 16 symmetric copies.
    classes = int((counts > 0).sum())
    shape = f"{args.window} x {args.window}" if args.window else "4 x 3"
    lines = {
        "blocks": f"{blocks:,}, in {classes:,} of {len(counts):,} classes",
        "shrinkage": f"{float(filters.shrinkage):,.0f} blocks",
        "training RMSE": f"{float(filters.rmse):.3f} of 255",
    }
    report.add(
        described(f"{shape} filters from {len(files):,} image{'s' * (len(files) > 1)}", lines),
        status=statuses(status),
        images=len(files),
        blocks=blocks,
        classes=classes,
        window=args.window,
        shrinkage=float(filters.shrinkage),
        rmse=float(filters.rmse),
    )
    if status != Status.CONVERGED:
        report.add(status.advice)
    report.wrote(filters=args.out)
    typer.echo(report.text(args.as_json))


@jax.enable_x64(False)
def apply(args: Apply) -> None:
    filters = jbrnn.load(args.filters, dtype="float32")
    if not isinstance(filters, upscale.Filters):
        raise ValueError(
            f"{args.filters} holds a {type(filters).__name__}, not what upscale train writes."
        )
    files = images.find(args.paths)
    report = Report()
    targets = _targets(files, args.out, args.filters, args.overwrite)
    for file, target in targets.items():
        small = images.read(file)
        large = np.asarray(upscale.apply(filters, small.pixels, average=args.average))
        dpi = small.dpi and (2 * small.dpi[0], 2 * small.dpi[1])
        images.write(target, images.Picture(large, small.profile, dpi))
        if not args.as_json:
            typer.echo(f"Wrote {target}, {large.shape[1]:,} x {large.shape[0]:,} pixels")
    if args.as_json:
        report.add(files={str(file): str(target) for file, target in targets.items()})
        typer.echo(report.text(args.as_json))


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
    checks.outputs(outputs, [filters, *targets], remedy="Pass another file or folder as --out.")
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
