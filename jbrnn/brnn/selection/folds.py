"""Cross-validation, with all folds in one compiled program."""

import dataclasses
import functools
import numbers
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn import arguments, driver
from jbrnn.brnn.arguments import Arguments
from jbrnn.brnn.model import Layout
from jbrnn.brnn.posterior import prediction
from jbrnn.brnn.posterior.distributions import Predictive, Probabilities
from jbrnn.brnn.selection.scores import scores
from jbrnn.core import axes, blas, checks, compiling, device, labels, trees
from jbrnn.core.checks import Data, Table, Values
from jbrnn.core.progress import bar, require_untraced
from jbrnn.core.trees import pytree, static
from jbrnn.likelihoods.classes import Classes


@pytree
class CrossValidation:
    """Each row as predicted by the fit that left it out.

    Attributes:
        predictive: The out-of-fold distributions, in the rows' order.
        scores: One value for each fold: "log_loss", and "rmse" and "correlation" for numbers or
            "accuracy" for classes.
        folds: Each row's fold, as a position in `labels`.
        labels: The folds' labels, sorted.
        status, epochs, gamma: Those of each fold's fit.
    """

    predictive: Predictive
    scores: dict[str, Array]
    folds: Array
    status: Array
    epochs: Array
    gamma: Array
    labels: tuple[Any, ...] = static(default=())

    @property
    def predictions(self) -> Values:
        """What `predict` gives: the mean, or the most probable class."""
        p = self.predictive
        if isinstance(p, Probabilities):
            return p._classes.decode(prediction.likeliest(p))
        return p.mean

    def __repr__(self) -> str:
        means = (f"{name}={values.mean(axis=0)}" for name, values in self.scores.items())
        return f"CrossValidation({len(self.labels)} folds, mean {', '.join(means)})"


@pytree
class Folds:
    """The number of folds, and the most rows that one trains on and one tests on."""

    by_row: Array | None  # Each row's fold, unless they are to be dealt at random.
    count: int = static()
    train: int = static()
    test: int = static()
    workers: str | None = static(default=None)  # The mapped axis that they are dealt out over.


@device.of_data
def cross_validate(
    key: Array, x: Data, y: Data, *, folds: int | Data = 10, progress: bool = False, **settings: Any
) -> CrossValidation:
    """Fits without each fold in turn, and predicts it. Each fit learns its own scaling.

    Args:
        key, x, y, **settings: Those of every fold's `fit`: x is (n, p), and y (n,) or (n, outputs).
        folds: How many random folds to deal the rows into, evenly within each class. Or a host
            array with each row's fold, (n,).
        progress: Runs the folds in turn from the host, and draws a bar.

    Returns:
        A `CrossValidation`, with predictions for the n rows and scores of shape (folds,).

    >>> x = np.linspace(-3, 3, 60)
    >>> result = cross_validate(jax.random.key(0), x, np.sin(x), folds=3)
    >>> result.scores["rmse"].shape, bool(abs(result.predictions - np.sin(x)).max() < 0.1)
    ((3,), True)
    """
    parsed, layout = arguments.parse(key, x, y, **settings)
    parsed = parsed.for_a_whole_fit()
    split, names = checked(parsed, folds)
    if progress not in (True, False):
        raise ValueError(f"Here progress must be True or False, not {progress!r}.")
    program = _watched if progress else driver.compiled(run)
    return named(blas.run(lambda: program(parsed, split), parsed.width), layout, names)


def checked(parsed: Arguments, folds: int | Data) -> tuple[Folds, tuple[Any, ...]]:
    """The folds, and their labels."""
    if parsed.table.axis is not None:
        raise ValueError("Folds take no axis_name. Use jbrnn.distributed.cross_validate.")
    if parsed.start is not None:
        advice = "If it was fitted on any of these rows, the scores are too good."
        warnings.warn(f"Every fold starts from the same model. {advice}", stacklevel=4)
    n, by_row = len(parsed.table.x), None
    if isinstance(folds, numbers.Number):
        names = tuple(range(checks.whole_number("folds", folds, least=2, most=n)))
        sizes = np.bincount(np.arange(n) % len(names))
    else:
        names, codes = _fold_labels(folds, n)
        sizes, by_row = np.bincount(codes), jax.device_put(codes)
    if n - sizes.max() < 2:
        raise ValueError(f"Every fold must leave at least 2 of the {n} rows to fit on.")
    train, test = int(n - sizes.min()), int(sizes.max())
    return Folds(by_row=by_row, count=len(names), train=train, test=test), names


def named(result: CrossValidation, layout: Layout, names: tuple[Any, ...]) -> CrossValidation:
    """The compiled program's result, in the caller's layout."""
    p = result.predictive
    p = _as_column(p) if layout.y_is_column and layout.classes is None else p
    return dataclasses.replace(
        result, predictive=dataclasses.replace(p, _layout=layout), labels=names
    )


def _fold_labels(folds: Data, n: int) -> tuple[tuple[Any, ...], np.ndarray]:
    if isinstance(folds, jax.core.Tracer):
        raise ValueError("folds decide the shapes, so they cannot be traced. Pass a NumPy array.")
    folds = jax.device_get(folds) if isinstance(folds, Array) else folds
    if np.shape(folds) != (n,):
        raise ValueError(
            f"folds must be a count, or ({n},) labels, not of shape {np.shape(folds)}."
        )
    cells, missing = labels.cells_of(folds)
    if missing.any():
        raise ValueError(f"folds has no label at row {missing.argmax()}. Give every row a fold.")
    names, codes = np.unique(cells, return_inverse=True)
    return labels.Labels.of(names).values, codes.astype(np.int32)


@compiling.program()
def _as_column(p: Predictive) -> Predictive:
    return dataclasses.replace(jax.tree.map(lambda a: a[:, None], p), outside=p.outside)


def _watched(parsed: Arguments, folds: Folds) -> CrossValidation:
    require_untraced(parsed)
    found, folds = [], _dealt(parsed, folds)
    with bar(folds.count) as show:
        for index in range(folds.count):
            show(index, f"fold {index + 1} of {folds.count}")
            fitted = driver.compiled(_fold)(parsed, folds, jax.device_put(np.int32(index)))
            found.append(jax.block_until_ready(fitted))
        show(folds.count, f"{folds.count} folds")
    return _by_row(jax.tree.map(lambda *parts: jnp.stack(parts), *found), folds.by_row)


def run(parsed: Arguments, folds: Folds) -> CrossValidation:
    folds, config = _dealt(parsed, folds), parsed.config
    each = config.cost(parsed.method.solver, parsed.table.rows(), folds.train).working_bytes
    fold, indices = (
        functools.partial(_fold, parsed, folds),
        jnp.arange(folds.count, dtype=jnp.int32),
    )
    found = axes.batch(fold, indices, over=folds.workers, bytes_each=config.members * each)
    return _by_row(found, folds.by_row)


def _fold(parsed: Arguments, folds: Folds, index: Array) -> CrossValidation:
    (x, y, weights, _, noise), inside = parsed.table.rows(), jnp.asarray(folds.by_row) == index

    def some(chosen: Array, size: int) -> Table:
        """The chosen rows, filled up to one size with rows of weight 0."""
        index = jnp.nonzero(chosen, size=size)[0]
        real = jnp.arange(size) < jnp.count_nonzero(chosen)
        return Table(
            x[index], y[index], jnp.where(real, weights[index], 0), None, trees.take(noise, index)
        )

    train, test = some(~inside, folds.train), some(inside, folds.test).rows()
    model = driver.fit(parsed._replace(table=train))
    p = prediction.at_rows(model, test.x, test.noise)
    return CrossValidation(
        predictive=p,
        scores=scores(p, test.y, test.weights),
        folds=jnp.cumsum(inside.astype(jnp.int32)) - 1,  # Places among its rows.
        status=model.status,
        epochs=model.epochs,
        gamma=model.gamma,
    )


@compiling.program()
def _by_row(found: CrossValidation, folds: Array) -> CrossValidation:
    places = found.folds[folds, jnp.arange(len(folds), dtype=jnp.int32)]
    by_row = jax.tree.map(lambda a: a[folds, places], found.predictive)
    return dataclasses.replace(found, predictive=by_row, folds=folds)


@driver.compiled
def _dealt(parsed: Arguments, folds: Folds) -> Folds:
    if folds.by_row is not None:
        return folds
    _, y, weights, *_ = parsed.table.rows()
    strata = y if isinstance(parsed.config.likelihood, Classes) else jnp.zeros_like(weights)
    by_row = deal(parsed.key, jnp.where(weights > 0, strata, -1), folds.count)
    return dataclasses.replace(folds, by_row=by_row)


@compiling.program("count")
def deal(key: Array, strata: Array, count: int) -> Array:
    """Shuffles the rows within each stratum, and deals them round the folds."""
    shuffle = jax.random.bits(jax.random.fold_in(key, count), strata.shape, jnp.uint32)
    return (jnp.argsort(jnp.lexsort((shuffle, strata))) % count).astype(jnp.int32)
