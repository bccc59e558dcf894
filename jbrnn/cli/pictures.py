"""What --plot draws."""

import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jbrnn
from jbrnn import plot
from jbrnn.pipeline.breeding_values import Effects
from jbrnn.pipeline.predictions import Predictions
from jbrnn.plot import canvas, fits
from jbrnn.posterior import members, outputs
from jbrnn.runtime import atomic, compiling
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.encoding.targets import Targets


def of_fit(
    path: pathlib.Path,
    model: jbrnn.Model,
    x: np.ndarray,
    encoder: Encoder,
    by_set: Mapping[str, Predictions],
    targets: Targets,
) -> None:
    """The history, over the first target's predictions, its fitted function and the relevance."""
    figure = Figure((13, 7.5), layout="constrained")
    above, below = figure.subplots(2, 3, height_ratios=(2, 3))
    plot.history(model, ax=list(above))
    _against_observed(below[0], by_set, targets)
    observed = by_set["train"].observed
    if model.classes:
        y = np.array(model.classes)[observed[:, 0].astype(int)]
    else:
        y = observed
    numeric = len(encoder.numeric)
    slopes = fits.steepness(model, x)[:numeric]
    scores = np.r_[slopes, _by_category(model, x, encoder)]
    names = np.array([*encoder.features[:numeric], *encoder.categories])
    shown = names != encoder.exposure
    fits.bars(below[2], scores[shown], tuple(names[shown].tolist()), 15)
    if x.shape[1] == numeric == 2:
        plot.surface(model, x, y, ax=below[1])
        figure.axes[-1].set_ylabel(f"predicted {canvas.text(targets.names[0])}")  # The colour bar.
    elif numeric:
        plot.curve(model, x, y, along=int(slopes.argmax()), ax=below[1])
        below[1].set_ylabel("probability" if model.classes else canvas.text(targets.names[0]))
    else:
        below[1].set_axis_off()
    save(figure, path)


def of_mixed_model(
    path: pathlib.Path,
    variances: Mapping[str, Any],
    effects: Effects | None,
    by_set: Mapping[str, Predictions],
    targets: Targets,
) -> None:
    """The first target's predictions and variances, over some targets' markers along the genome."""
    traits = targets.names[:4] if effects else ()
    figure = Figure((12, 4.5 + 2.4 * len(traits)), layout="constrained")
    grid = figure.add_gridspec(1 + len(traits), 2, height_ratios=(4.5, *[2.4] * len(traits)))
    _against_observed(figure.add_subplot(grid[0, 0]), by_set, targets)
    ax = figure.add_subplot(grid[0, 1])
    ax.barh(list(map(canvas.text, variances)), [np.ravel(each)[0] for each in variances.values()])
    ax.locator_params(axis="x", nbins=5)
    ax.set_xlabel(f"variance in {canvas.text(targets.names[0])}")
    ax.invert_yaxis()
    for j, name in enumerate(traits):
        assert effects is not None
        place = {key: effects.names.get(key[:-1]) for key in ("chromosomes", "positions")}
        ax = figure.add_subplot(grid[1 + j, :])
        if effects.z is None or np.isnan(effects.z[:, j]).all():
            plot.genome(effects.mean[:, j], **place, ax=ax)
            ax.set_ylabel(f"effect on {canvas.text(name)}")
        else:
            plot.manhattan(effects.z[:, j], **place, ax=ax)
            ax.set_ylabel(f"-log10 p for {canvas.text(name)}")
    save(figure, path)


def of_predictions(path: pathlib.Path, by_set: Mapping[str, Predictions], targets: Targets) -> None:
    """Predicted against observed, or without targets how the predictions are spread."""
    figure = Figure((6, 5.5), layout="constrained")
    ax = figure.subplots()
    if not _against_observed(ax, by_set, targets):
        predicted = np.concatenate([p.predicted[:, 0] for p in by_set.values()])
        if targets.classes:
            sizes = np.bincount(predicted, minlength=len(targets.classes))
            ax.bar(range(len(sizes)), sizes, tick_label=list(map(canvas.text, targets.classes)))
        else:
            ax.hist(predicted, "sturges")
        ax.set(xlabel=f"predicted {canvas.text(targets.names[0])}", ylabel="rows")
    save(figure, path)


def of_clusters(path: pathlib.Path, clusters: jbrnn.xcm.Clusters, x: np.ndarray) -> None:
    figure = Figure((7.5, 6.5), layout="constrained")
    plot.clusters(clusters, x[:: -(-x.size // 2**24)], ax=figure.subplots())
    save(figure, path)


def of_counts(path: pathlib.Path, rows: Sequence[Mapping[str, Any]], chosen: int) -> None:
    """The sum of squares and the silhouette against k."""
    figure = Figure((11, 4.2), layout="constrained")
    ks = [row["k"] for row in rows]
    titles = {"inertia": "sum of squares", "silhouette": "silhouette (higher is better)"}
    for ax, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        ax.plot(ks, [row[name] for row in rows], "o-")
        ax.axvline(chosen, color="gray", linestyle=":", label=f"best silhouette: k = {chosen}")
        ax.set(xlabel="k", ylabel=title, xscale="log" if ks[-1] > 4 * len(ks) * ks[0] else "linear")
        shown = ks[:: -(-len(ks) // 12)]
        ax.set_xticks(shown, map(str, shown))
        ax.minorticks_off()
    ax.legend()
    save(figure, path)


def _by_category(model: jbrnn.Model, x: np.ndarray, encoder: Encoder) -> list[float]:
    """How far the outputs move when a column's categories are shuffled among the rows.

    A slope along one indicator leads to rows that cannot exist. For a linear effect the two agree.
    """
    if not encoder.categories:
        return []
    generator = np.random.default_rng(0)
    scores = []
    x = x[generator.permutation(len(x))[:2000]]
    unshuffled = np.array(_outputs(model, x))
    for name in encoder.categories:
        shuffled = x.copy()
        block = encoder.positions[name]
        shuffled[:, block] = generator.permutation(x[:, block])
        change = np.array(_outputs(model, shuffled)) - unshuffled
        scores.append(np.sqrt(np.mean(change**2) / 2))
    return scores


@compiling.program()
def _outputs(model: jbrnn.Model, x: jax.Array) -> jax.Array:
    def of(member: jbrnn.Model) -> jax.Array:
        return outputs.mean_at(member, outputs.scaled(member, x))

    return members.each(of, model).mean(axis=0)


def _against_observed(ax: Axes, by_set: Mapping[str, Predictions], targets: Targets) -> bool:
    """Whether there was anything to draw. A table of counts shows the last set alone."""
    known = {name: p for name, p in by_set.items() if not np.isnan(p.observed[:, 0]).all()}
    for name, p in list(known.items())[-1 if targets.classes else 0 :]:
        pair = p.observed[:, 0], p.predicted[:, 0]
        if targets.classes:
            fits.counts(ax, *pair, targets.classes, name)
        else:
            fits.pairs(ax, *pair, canvas.text(targets.names[0]), name)
    return bool(known)


def save(figure: Figure, path: pathlib.Path) -> None:
    """Writes a picture, whole or not at all, in the format of its name's ending."""
    with atomic.writing(path) as stream:
        figure.savefig(stream, format=path.suffix[1:].lower(), dpi=120)
