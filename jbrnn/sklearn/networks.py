"""Bayesian regularized networks as estimators."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jax import Array
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

import jbrnn
from jbrnn.brnn import data
from jbrnn.brnn.arguments import Kernels
from jbrnn.brnn.posterior import blocks
from jbrnn.core import checks, columns, labels
from jbrnn.core.checks import Data
from jbrnn.core.trees import PyTree
from jbrnn.likelihoods import BY_NAME, Bernoulli, Categorical, Likelihood, Ordinal, StudentT
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.counts import Counts
from jbrnn.networks.building import Groups, Neurons
from jbrnn.networks.dense import Activation
from jbrnn.networks.starts import default_neurons
from jbrnn.sklearn.base import Estimator, row_weights
from jbrnn.tables import grouping, outliers, unknown
from jbrnn.tables.encoder import Impute
from jbrnn.tables.table import Table

_OPTIONS = jbrnn.Options()


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class _Network(Estimator):
    neurons: Neurons | None = dataclasses.field(default=None, kw_only=False)
    activation: Activation | None = None
    groups: Groups | None = None
    network: jbrnn.Network | None = None
    prior: str | PyTree = "layer"
    kernel: Kernels | None = "auto"
    inducing: int | bool | str = "auto"
    rank: int | str = "auto"
    members: int = 1
    solver: str = "auto"
    epochs: int = _OPTIONS.epochs
    tolerance: Any = _OPTIONS.tolerance
    patience: Any = _OPTIONS.patience
    impute: Impute = "auto"
    random_state: Any = None
    verbose: bool = False

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the relevance. A plain network needs prior="input" for it."""
        check_is_fitted(self)
        if self.model_.relevance is None:
            raise AttributeError('feature_importances_ needs kernel="auto" or prior="input".')
        relevance = np.atleast_2d(self.model_.relevance).mean(axis=0)
        encoder = self._encoder
        # A gap or a category moves a row along several features at once.
        by_column = np.array(
            [np.linalg.norm(relevance[encoder.positions.get(name, [])]) for name in encoder.header]
        )
        return by_column / (by_column.sum() or 1)

    @property
    def _takes_all_columns(self) -> bool:
        return self.groups is not None or self.network is not None or self._has_own_kernel

    @property
    def _has_own_kernel(self) -> bool:
        return not isinstance(self.kernel, str | None)

    @property
    def _is_automatic(self) -> bool:
        """Whoever says anything about the network gets that network alone."""
        if not isinstance(self.kernel, str):
            return False
        checks.choice("A kernel that is no jbrnn.kernels.Kernel or None", self.kernel, ("auto",))
        named = self.neurons, self.activation, self.groups, self.network
        is_usual = isinstance(self.prior, str) and (self.prior, self.solver) == ("layer", "auto")
        return is_usual and all(given is None for given in named)

    @property
    def _indicates_gaps(self) -> bool:
        return self.network is None and isinstance(self.prior, str)

    @property
    def _takes_cycles(self) -> bool:
        """A kernel or a network of the user's own expects one number for a date."""
        return self._indicates_gaps and not self._has_own_kernel

    def outside(self, X: Data) -> np.ndarray:
        """Which rows lie beyond the training rows' range, where the model promises little."""
        is_outside = self._at(self._predictive, *self._with_gaps(X)).outside
        if is_outside is None:
            raise ValueError("This model is from a release that kept no range. Fit it again.")
        return np.asarray(is_outside)

    def _predictive(self, model: jbrnn.Model, x: np.ndarray, gaps: np.ndarray) -> jbrnn.Predictive:
        return unknown.predictive(self._encoder, model, x, gaps)

    def _training_rows(
        self, x: Data, y: Data, sample_weight: Data | None, **for_y: Any
    ) -> tuple[Table, np.ndarray, np.ndarray]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        table = self._table(x, reset=True, fewest=2)
        y = checks.with_gaps_for_masks(y)
        y = check_array(y, ensure_2d=False, ensure_all_finite=False, input_name="y", **for_y)
        check_consistent_length(table.values, y)
        return table, y, row_weights(sample_weight, len(table))

    def _architecture(self, rows: int) -> dict[str, Any]:
        """`neurons`, `groups` and `kernel`, for the features."""
        encoder, neurons, groups = self._encoder, self.neurons, self.groups
        if self._is_automatic:
            return grouping.automatic_model(encoder) | {
                "inducing": self.inducing,
                "rank": self.rank,
            }
        if groups is not None and not encoder.is_plain:
            groups = grouping.by_features(encoder, groups)
        if self._has_own_kernel:
            kernel = grouping.kernel_by_features(encoder, self.kernel)
            return {
                "neurons": neurons,
                "groups": groups,
                "kernel": kernel,
                "inducing": self.inducing,
                "rank": self.rank,
            }
        if groups is not None:
            return {"neurons": neurons, "groups": groups}
        if self.network is not None:
            return {"neurons": neurons}
        if isinstance(self.prior, str) and (found := grouping.automatic(encoder, neurons, rows)):
            return found
        return {"neurons": default_neurons(rows, len(self.means_)) if neurons is None else neurons}

    def _on_features(self, likelihood: Likelihood | None) -> Likelihood | None:
        if likelihood is None or (column := data.exposure(likelihood)) is None:
            return likelihood
        return likelihood.replace(exposure=self._encoder.positions[self._encoder.header[column]][0])

    def _fit_network(
        self,
        x: Table,
        y: np.ndarray,
        weights: np.ndarray,
        likelihood: Likelihood | None,
        noise: np.ndarray | None = None,
    ) -> None:
        """Known variances travel as more columns of y."""

        def fit(key: Array, x: Data, cells: np.ndarray, weights: np.ndarray) -> jbrnn.Model:
            own, known = (cells, None) if noise is None else np.split(cells, 2, axis=1)
            shared = ("activation", "network", "members", "solver")
            chosen = self._on_features(likelihood)
            if chosen is None and noise is None and self._is_automatic:
                counted = weights > 0
                features = np.asarray(x)[counted]
                chosen = outliers.noise_for(features, own[counted], 'likelihood="gaussian"')
            return jbrnn.fit(
                key,
                x,
                own.reshape(-1, *y.shape[1:]),
                weights=weights,
                noise=known,
                likelihood=chosen,
                prior=None if isinstance(self.prior, str) and self.prior == "layer" else self.prior,
                options=jbrnn.Options(
                    epochs=self.epochs, tolerance=self.tolerance, patience=self.patience
                ),
                progress=bool(self.verbose),
                **self._architecture(int(np.sum(weights > 0))),
                **{name: getattr(self, name) for name in shared},
            )

        self._fit(fit, x, y if noise is None else np.column_stack([y, noise]), weights)
        self.n_iter_ = int(self.model_.epochs.max())


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class BRNNRegressor(RegressorMixin, _Network):
    """Kernel terms and a network for one or several numbers, with error bars and nothing to tune.

    Parameters:
        neurons, activation, groups, network, prior, solver: As in `jbrnn.fit`. Any of them turns
            the automatic model off.
        kernel: "auto" for the automatic model, None for a plain network, or kernels of your own,
            whose columns are X's.
        inducing, rank, members: As in `jbrnn.fit`.
        epochs, tolerance, patience: As in `jbrnn.Options`.
        impute: With "auto", a gap in X takes its column's mean, common gaps get an indicator, and
            a warning counts them. True fills in the means alone, and False makes a gap an error.
        random_state: A seed for the starting weights.
        verbose: Whether to draw a progress bar.
        nu: If given, the noise is Student's t with these degrees of freedom, for outliers.
        likelihood: "poisson" or "negative-binomial" for counts, "heteroscedastic" for noise that
            depends on X, or a `Likelihood` for numbers. Its `exposure` is a column of X. The
            default is "gaussian", or in the automatic model Student's t if y has wild values.

    Attributes:
        model_: The `jbrnn.Model`.
        n_iter_: How many epochs ran.
        means_: What `impute` fills in, for each of the model's features.
    """

    nu: float | None = None
    likelihood: Likelihood | str | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = isinstance(self._given, Counts)
        return tags

    def fit(
        self, X: Data, y: Data, sample_weight: Data | None = None, noise: Data | None = None
    ) -> Self:
        """`sample_weight` counts rows: 2 is the row twice, and 0 leaves it out.

        `noise` holds y's known variances, like y or as one number.
        """
        given, (x, y, weights) = y, self._training_rows(X, y, sample_weight, dtype=np.float64)
        known = data.variances(noise, given, weights, None)
        remedy = "Fill it in, or leave the row out by giving it 0 in sample_weight."
        checks.check_finite("y", y, None, remedy, weights > 0)
        likelihood = self._checked(x, y, weights)
        self._fit_network(
            x, y, weights, likelihood, None if known is None else np.array(known, float)
        )
        return self

    @property
    def _given(self) -> Any:
        return BY_NAME.get(self.likelihood) if isinstance(self.likelihood, str) else self.likelihood

    @property
    def _takes_all_columns(self) -> bool:
        return super()._takes_all_columns or data.exposure(self._given) is not None

    def _checked(self, table: Table, y: np.ndarray, weights: np.ndarray) -> Likelihood | None:
        """The likelihood, once the rows are known to suit it. The fit has them in another order."""
        if self.likelihood is None:
            return None if self.nu is None else StudentT(self.nu)
        if self.nu is not None:
            raise ValueError("nu chooses Student's t. Pass either that or likelihood.")
        if isinstance(self.likelihood, str):
            checks.choice("likelihood", self.likelihood, BY_NAME)
        if isinstance(likelihood := self._given, Classes):
            raise ValueError("For classes, use BRNNClassifier or BRNNOrdinal.")
        if (column := data.exposure(likelihood)) is not None:
            (column,) = columns.positions("exposure", column, len(table.names), tuple(table.names))
            likelihood = likelihood.replace(exposure=column)
        data.check_counts(likelihood, table.values, y, weights)
        return likelihood

    def predict(self, X: Data, return_std: bool = False) -> Any:
        """The mean of y, and with `return_std` also its deviation, noise included."""
        rows = self._with_gaps(X)
        if not return_std:
            return self._at(functools.partial(unknown.mean, self._encoder), *rows)
        p = self._at(self._predictive, *rows)
        return p.mean, p.std

    def predict_interval(self, X: Data, level: float = 0.95) -> tuple[Any, Any]:
        """The ends of the central interval that holds y with this probability."""
        p = self._at(self._predictive, *self._with_gaps(X))
        return self._at(lambda _: blocks.interval(p, level))


class _Classifier(ClassifierMixin, _Network):
    def fit(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """`sample_weight` counts rows: 2 is the row twice, and 0 leaves it out."""
        x, cells, weights = self._training_rows(X, y, sample_weight, dtype=None)
        cells, counted = column_or_1d(cells, warn=True), weights > 0
        if (missing := labels.cells_of(cells)[1] & counted).any():
            raise ValueError(
                f"y holds NaN, or no class, at row {missing.argmax()}. Fill it in, or leave the "
                "row out by giving it 0 in sample_weight."
            )
        if cells.dtype.kind == "f":
            checks.check_finite("y", cells, None, "That is no class.", counted)
        self.classes_ = self._classes(cells[counted])
        if len(self.classes_) < 2:
            raise ValueError("y has only one class among the rows that count. It needs two.")
        order, likelihood = self._ranking(y)
        self._columns = np.argsort(order)  # Of the model's probabilities, for each of classes_.
        codes = np.zeros(len(x), int)
        codes[counted] = self._columns[np.searchsorted(self.classes_, cells[counted])]
        self._fit_network(x, codes, weights, likelihood)
        layout = dataclasses.replace(
            self.model_._layout, classes=labels.Labels.of(self.classes_[order])
        )
        self.model_ = dataclasses.replace(self.model_, _layout=layout)
        return self

    def predict_log_proba(self, X: Data) -> np.ndarray:
        logs: Any = self._at(self._predictive, *self._with_gaps(X))
        return logs._logs[:, self._columns]

    def predict_proba(self, X: Data) -> np.ndarray:
        """Each class's probability, averaged over the posterior, in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Data) -> np.ndarray:
        """The most probable class."""
        best = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[best]

    def _classes(self, cells: np.ndarray) -> np.ndarray:
        check_classification_targets(cells)
        return np.unique(cells)

    def _ranking(self, y: Data) -> tuple[np.ndarray, Likelihood]:
        """The positions in `classes_` of the model's classes, and its likelihood."""
        k = len(self.classes_)
        return np.arange(k), Bernoulli() if k == 2 else Categorical(k)


class BRNNClassifier(_Classifier):
    """A network for two or more classes in no order. Its parameters are `BRNNRegressor`'s.

    Attributes:
        classes_: The labels, sorted.
    """


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class BRNNOrdinal(_Classifier):
    """A probit network for ordered classes. Its other parameters are `BRNNRegressor`'s.

    Parameters:
        order: The labels from lowest to highest. Numbers and ordered categoricals have their own.

    Attributes:
        classes_: The labels, sorted, as scikit-learn's metrics expect of `predict_proba`.
        order_: The labels from lowest to highest.
        thresholds_: The thresholds between them.
    """

    order: Sequence[Any] | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # On classes that have no order.
        return tags

    @property
    def thresholds_(self) -> np.ndarray:
        return self.model_.thresholds

    def _classes(self, cells: np.ndarray) -> np.ndarray:
        if self.order is None:
            return super()._classes(cells)
        Ordinal(labels=self.order)  # It checks them.
        if self._is_recoded(cells):
            return np.arange(len(self.order))
        if unknown := set(cells.tolist()) - set(self.order):
            raise ValueError(f"y holds {unknown.pop()!r}, which is not in order={self.order}.")
        return np.unique(np.array(list(self.order)))

    def _is_recoded(self, cells: np.ndarray) -> bool:
        """Wrappers such as `cross_val_predict` pass each label's position among the sorted ones."""
        assert self.order is not None
        present = set(cells.tolist())
        are_codes = cells.dtype.kind in "iu" and present <= set(range(len(self.order)))
        return are_codes and not present <= set(self.order)

    def _ranking(self, y: Data) -> tuple[np.ndarray, Likelihood]:
        known, declared = self.classes_.tolist(), getattr(y, "dtype", None)
        if self.order is not None:
            ranked = list(self.order)
            if self._is_recoded(self.classes_):
                ranked = [sorted(ranked).index(label) for label in ranked]
        elif getattr(declared, "ordered", False) or type(declared).__name__ == "Enum":  # Polars's
            ranked = [label for label in y.dtype.categories if label in known]
        else:
            ranked = labels.by_value(known, "order=[...]")
        order = np.array([known.index(label) for label in ranked])
        self.order_ = self.classes_[order]
        return order, Ordinal(len(order))
