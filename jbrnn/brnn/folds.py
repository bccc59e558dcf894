"""Cross-validation, with all folds in one compiled program."""

import contextlib
import dataclasses
import functools
import numbers
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn import arguments, prediction, program, slices
from jbrnn.brnn.distributions import Predictive, Probabilities
from jbrnn.brnn.likelihoods.classes import Classes
from jbrnn.brnn.plan import Plan
from jbrnn.brnn.program import Job
from jbrnn.brnn.scores import scores
from jbrnn.brnn.start import Given
from jbrnn.core import axes, checks, compiling, labels
from jbrnn.core.checks import Data, Table, Values
from jbrnn.core.progress import Bar
from jbrnn.core.trees import pytree, static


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


class _Shape(NamedTuple):
    """The number of folds, and the most rows that one trains on and one tests on."""

    folds: int
    train: int
    test: int


class Folded(NamedTuple):
    """A job with its folds, checked."""

    job: Job
    assigned: Array | None  # Each row's fold, unless they are to be dealt at random.
    shape: _Shape
    labels: tuple[Any, ...]

    @classmethod
    def of(cls, job: Job, folds: int | Data) -> "Folded":
        if job.given.table.axis is not None:
            raise ValueError("Folds take no axis_name. Use jbrnn.distributed.cross_validate.")
        if job.given.warm is not None:
            advice = "If it was fitted on any of these rows, the scores are too good."
            warnings.warn(f"Every fold starts from the same model. {advice}", stacklevel=3)
        n, assigned = len(job.given.table.x), None
        if isinstance(folds, numbers.Number):
            names = tuple(range(checks.whole_number("folds", folds, least=2, most=n)))
            sizes = np.bincount(np.arange(n) % len(names))
        else:
            names, codes = _fold_labels(folds, n)
            sizes, assigned = np.bincount(codes), jax.device_put(codes)
        if n - sizes.max() < 2:
            raise ValueError(f"Every fold must leave at least 2 of the {n} rows to fit on.")
        return cls(job, assigned, _Shape(len(names), int(n - sizes.min()), int(sizes.max())), names)

    def named(self, result: CrossValidation) -> CrossValidation:
        """The compiled program's result, in the caller's layout."""
        p, layout = result.predictive, self.job.layout
        if layout.y_is_column and layout.classes is None:
            p = _as_column(p)
        p = dataclasses.replace(p, _layout=layout)
        return dataclasses.replace(result, predictive=p, labels=self.labels)


def cross_validate(
    key: Array, x: Data, y: Data, *, folds: int | Data = 10, progress: bool = False, **settings: Any
) -> CrossValidation:
    """Fits without each fold in turn, and predicts it. Each fit learns its own scaling.

    Args:
        folds: How many random folds to deal the rows into, evenly within each class. Or a host
            array with each row's fold.
        progress: Runs the folds in turn from the host, and draws a bar.
        **settings: Any of `fit`'s. Every fold's fit has them, and the same key.

    >>> import jbrnn
    >>> x = np.linspace(-3, 3, 60)
    >>> result = jbrnn.cross_validate(jax.random.key(0), x, np.sin(x), folds=3)
    >>> result.scores["rmse"].shape, bool(abs(result.predictions - np.sin(x)).max() < 0.1)
    ((3,), True)
    """
    folded = Folded.of(arguments.job(key, x, y, **settings), folds)
    job, assigned, shape, _ = folded
    if progress not in (True, False):
        raise ValueError(f"Here progress must be True or False, not {progress!r}.")
    if progress:
        return folded.named(_watched(job, assigned, shape))
    return folded.named(run(job.key, job.given, assigned, job.plan, job.limit, shape))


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


@jax.jit
def _as_column(p: Predictive) -> Predictive:
    return jax.tree.map(lambda a: a[:, None], p)


def _watched(job: Job, folds: Array | None, shape: _Shape) -> CrossValidation:
    slices.require_host(job)
    found, folds = [], _dealt(job.key, job.given, folds, job.plan, shape.folds)
    with contextlib.closing(Bar(shape.folds)) as bar:
        for index in range(shape.folds):
            bar.show(index, f"fold {index + 1} of {shape.folds}")
            own = jax.device_put(np.int32(index))
            fitted = _fold(own, job.key, job.given, folds, job.plan, job.limit, shape)
            found.append(jax.block_until_ready(fitted))
        bar.show(shape.folds, f"{shape.folds} folds")
    return _by_row(jax.tree.map(lambda *parts: jnp.stack(parts), *found), folds)


@compiling.program(compiling.NETWORKS, "plan", "limit", "shape", "workers")
def run(
    key: Array,
    given: Given,
    folds: Array | None,
    plan: Plan,
    limit: int,
    shape: _Shape,
    workers: str | None = None,
) -> CrossValidation:
    dealt, table = _dealt(key, given, folds, plan, shape.folds), given.table
    found = axes.batch(
        lambda index: _fold(index, key, given, dealt, plan, limit, shape),
        jnp.arange(shape.folds, dtype=jnp.int32),
        over=workers,
        bytes_each=plan.members * plan.cost(table.rows(), shape.train).working,
    )
    return _by_row(found, dealt)


@compiling.program(compiling.NETWORKS, "plan", "limit", "shape")
def _fold(
    index: Array, key: Array, given: Given, folds: Array, plan: Plan, limit: int, shape: _Shape
) -> CrossValidation:
    x, y, weights, _ = given.table.rows()

    def some(chosen: Array, size: int) -> Table:
        """The chosen rows, filled up to one size with rows of weight 0."""
        index = jnp.nonzero(chosen, size=size)[0]
        real = jnp.arange(size) < jnp.count_nonzero(chosen)
        return Table(x[index], y[index], jnp.where(real, weights[index], 0))

    train, test = some(folds != index, shape.train), some(folds == index, shape.test).rows()
    model = program.fit(key, given._replace(table=train), plan, limit)
    p = prediction.at_rows(model, test.x)
    return CrossValidation(
        predictive=p,
        scores=scores(p, test.y, test.weights),
        folds=jnp.cumsum((folds == index).astype(jnp.int32)) - 1,  # Places among its rows.
        status=model.status,
        epochs=model.epochs,
        gamma=model.gamma,
    )


@jax.jit
def _by_row(found: CrossValidation, folds: Array) -> CrossValidation:
    places = found.folds[folds, jnp.arange(len(folds), dtype=jnp.int32)]
    by_row = jax.tree.map(lambda a: a[folds, places], found.predictive)
    return dataclasses.replace(found, predictive=by_row, folds=folds)


@functools.partial(jax.jit, static_argnames=("plan", "count"))
def _dealt(key: Array, given: Given, folds: Array | None, plan: Plan, count: int) -> Array:
    """The given folds, or else random ones."""
    _, y, weights, _ = given.table.rows()
    strata = y if isinstance(plan.likelihood, Classes) else jnp.zeros_like(weights)
    return deal(key, jnp.where(weights > 0, strata, -1), count) if folds is None else folds


def deal(key: Array, strata: Array, count: int) -> Array:
    """Shuffles the rows within each stratum, and deals them round the folds."""
    shuffle = jax.random.bits(jax.random.fold_in(key, count), strata.shape, jnp.uint32)
    return (jnp.argsort(jnp.lexsort((shuffle, strata))) % count).astype(jnp.int32)
