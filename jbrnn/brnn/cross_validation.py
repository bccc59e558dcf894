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

from jbrnn.brnn import arguments, costs, differentiation, driver, stages
from jbrnn.brnn.request import Arguments
from jbrnn.core import axes, checks, labels, trees
from jbrnn.core.checks import Data, Table, Values
from jbrnn.core.layout import Layout
from jbrnn.core.trees import pytree, static
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.likelihoods.predictive.probabilities import likeliest
from jbrnn.posterior import distribution
from jbrnn.posterior.scores import scores
from jbrnn.runtime import blas, compiling, device
from jbrnn.runtime.progress import bar, require_untraced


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
        classes = self.predictive.layout.classes
        if classes is None:
            return self.predictive.mean
        return classes.decode(likeliest(self.predictive))

    def __repr__(self) -> str:
        means = (f"{name}={values.mean(axis=0)}" for name, values in self.scores.items())
        return f"CrossValidation({len(self.labels)} folds, mean {', '.join(means)})"


@pytree
class Folds:
    """The division of the rows.

    Attributes:
        by_row: Each row's fold, unless they are to be dealt at random.
        count, train, test: The number of folds, and the most rows that one trains and tests on.
        workers: The mapped axis that they are dealt out over.
    """

    by_row: Array | None
    count: int = static()
    train: int = static()
    test: int = static()
    workers: str | None = static(default=None)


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
    parsed = differentiation.of_whole_fit(parsed)
    division, names = checked(parsed, folds)
    if progress not in (True, False):
        raise ValueError(f"Here progress must be True or False, not {progress!r}.")
    program = _watched if progress else driver.compiled(run, driver.tuning_of_rounds(parsed))
    return named(blas.run(lambda: program(parsed, division), costs.width(parsed)), layout, names)


def checked(parsed: Arguments, folds: int | Data) -> tuple[Folds, tuple[Any, ...]]:
    """Checks the `folds` argument, and returns the folds with their labels."""
    if parsed.table.axis is not None:
        raise ValueError("Folds take no axis_name. Use jbrnn.distributed.cross_validate.")
    if parsed.start is not None:
        advice = "If it was fitted on any of these rows, the scores are too good."
        warnings.warn(f"Every fold starts from the same model. {advice}", stacklevel=4)
    n = len(parsed.table.x)
    by_row = None
    if isinstance(folds, numbers.Number):
        names = tuple(range(checks.whole_number("folds", folds, least=2, most=n)))
        sizes = np.bincount(np.arange(n) % len(names))
    else:
        names, codes = _fold_labels(folds, n)
        sizes = np.bincount(codes)
        by_row = jax.device_put(codes)
    if n - sizes.max() < 2:
        raise ValueError(f"Every fold must leave at least 2 of the {n} rows to fit on.")
    division = Folds(
        by_row=by_row, count=len(names), train=int(n - sizes.min()), test=int(sizes.max())
    )
    return division, names


def run(parsed: Arguments, folds: Folds) -> CrossValidation:
    """Returns the result for all folds, without its labels."""
    folds = _dealt(parsed, folds)
    working_bytes = costs.affordable(parsed, parsed.table.rows(), folds.train).working_bytes
    by_fold = axes.batch(
        functools.partial(_fold, parsed, folds),
        jnp.arange(folds.count, dtype=jnp.int32),
        over=folds.workers,
        bytes_each=parsed.spec.members * working_bytes,
    )
    return _in_order_of_rows(by_fold, folds.by_row)


def named(result: CrossValidation, layout: Layout, names: tuple[Any, ...]) -> CrossValidation:
    """Returns the compiled program's result in the caller's layout."""
    predicted = result.predictive
    if layout.y_is_column and layout.classes is None:
        predicted = _as_column(predicted)
    predicted = dataclasses.replace(predicted, layout=layout)
    return dataclasses.replace(result, predictive=predicted, labels=names)


@compiling.program("count")
def deal(key: Array, strata: Array, count: int) -> Array:
    """Shuffles the rows within each stratum, and deals them round the folds."""
    shuffle = jax.random.bits(jax.random.fold_in(key, count), strata.shape, jnp.uint32)
    return (jnp.argsort(jnp.lexsort((shuffle, strata))) % count).astype(jnp.int32)


def _fold_labels(folds: Data, n: int) -> tuple[tuple[Any, ...], np.ndarray]:
    if isinstance(folds, jax.core.Tracer):
        raise ValueError("folds decide the shapes, so they cannot be traced. Pass a NumPy array.")
    if isinstance(folds, Array):
        folds = jax.device_get(folds)
    if np.shape(folds) != (n,):
        raise ValueError(
            f"folds must be a count, or ({n},) labels, not of shape {np.shape(folds)}."
        )
    values, is_missing = labels.cells_of(folds)
    if is_missing.any():
        raise ValueError(f"folds has no label at row {is_missing.argmax()}. Give every row a fold.")
    names, codes = np.unique(values, return_inverse=True)
    return labels.Labels.of(names).values, codes.astype(np.int32)


@compiling.program()
def _as_column(predicted: Predictive) -> Predictive:
    as_column = jax.tree.map(lambda leaf: leaf[:, None], predicted)
    return dataclasses.replace(as_column, outside=predicted.outside)


def _watched(parsed: Arguments, folds: Folds) -> CrossValidation:
    require_untraced(parsed)
    folds = _dealt(parsed, folds)
    results = []
    with bar(folds.count) as show:
        for index in range(folds.count):
            show(index, f"fold {index + 1} of {folds.count}")
            result = driver.compiled(_fold)(parsed, folds, jax.device_put(np.int32(index)))
            results.append(jax.block_until_ready(result))
        show(folds.count, f"{folds.count} folds")
    by_fold = jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)
    return _in_order_of_rows(by_fold, folds.by_row)


def _fold(parsed: Arguments, folds: Folds, index: Array) -> CrossValidation:
    """Returns one fold's result, whose `folds` has each row's place among those of this fold."""
    data = parsed.table.rows()
    is_inside = jnp.asarray(folds.by_row) == index

    def rows_where(is_chosen: Array, size: int) -> Table:
        """Returns the chosen rows, filled up to one size with rows of weight 0."""
        (positions,) = jnp.nonzero(is_chosen, size=size)
        chosen = trees.take(data, positions)
        weights = jnp.where(jnp.arange(size) < jnp.count_nonzero(is_chosen), chosen.weights, 0)
        return Table(chosen.x, chosen.y, weights, None, chosen.noise)

    model = stages.fit(parsed._replace(table=rows_where(~is_inside, folds.train)))
    test = rows_where(is_inside, folds.test).rows()
    model.likelihood.require_std(model.targets)
    predicted = distribution.at_rows(model, test.x, test.noise)
    return CrossValidation(
        predictive=predicted,
        scores=scores(predicted, test.y, test.weights),
        folds=jnp.cumsum(is_inside.astype(jnp.int32)) - 1,
        status=model.status,
        epochs=model.epochs,
        gamma=model.gamma,
    )


@compiling.program()
def _in_order_of_rows(by_fold: CrossValidation, folds: Array) -> CrossValidation:
    places = by_fold.folds[folds, jnp.arange(len(folds), dtype=jnp.int32)]
    by_row = jax.tree.map(lambda leaf: leaf[folds, places], by_fold.predictive)
    return dataclasses.replace(by_fold, predictive=by_row, folds=folds)


@driver.compiled
def _dealt(parsed: Arguments, folds: Folds) -> Folds:
    """Deals any rows that have no fold yet. Classes and the rows of weight 0 are strata."""
    if folds.by_row is not None:
        return folds
    data = parsed.table.rows()
    strata = data.y if parsed.spec.likelihood.is_separable else jnp.zeros_like(data.weights)
    by_row = deal(parsed.key, jnp.where(data.weights > 0, strata, -1), folds.count)
    return dataclasses.replace(folds, by_row=by_row)
