"""Bayesian regularized networks as estimators."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

import jbrnn
from jbrnn.core import checks, columns, known_noise, labels
from jbrnn.core.checks import Data
from jbrnn.core.trees import PyTree
from jbrnn.likelihoods import Likelihood, Ordinal, StudentT
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.counts import Counts
from jbrnn.networks.building import Groups, Neurons
from jbrnn.networks.dense import Activation
from jbrnn.pipeline import architecture, dataset
from jbrnn.pipeline.dataset import Dataset
from jbrnn.pipeline.design import Design
from jbrnn.pipeline.recipe import LIKELIHOODS, Kernels, Recipe
from jbrnn.pipeline.table_model import TableModel
from jbrnn.posterior import blocks
from jbrnn.sklearn.base import Estimator, row_weights, running
from jbrnn.tables.encoding.encoder import Impute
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
        terms = self.model_.terms
        for name in encoder.coded:  # A code has no slope, and its effects' deviation stands in.
            (t,) = terms.by_name()[architecture.term_of_categories(name)]
            relevance[encoder.positions[name]] = np.sqrt(terms.variances[..., t, :].mean())
        # A gap or a category moves a row along several features at once.
        by_column = np.array(
            [np.linalg.norm(relevance[encoder.positions.get(name, [])]) for name in encoder.header]
        )
        return by_column / (by_column.sum() or 1)

    def outside(self, X: Data) -> np.ndarray:
        """Returns which rows lie beyond the training range, where the model promises little."""
        is_outside = self._predictive(X).outside
        if is_outside is None:
            raise ValueError("This model is from a release that kept no range. Fit it again.")
        return np.asarray(is_outside)

    def _predictive(self, x: Data) -> jbrnn.Predictive:
        rows = self._rows(x)
        with running():
            return self._fitted.predictive(rows)

    @property
    def _fitted(self) -> TableModel:
        return TableModel(self.model_, self._encoder)

    def _recipe(self) -> Recipe:
        """Whoever says anything about the network gets that network alone."""
        is_by_layer = isinstance(self.prior, str) and self.prior == "layer"
        recipe = Recipe(
            kernel=self.kernel,
            neurons=self.neurons,
            activation=self.activation,
            groups=self.groups,
            network=self.network,
            prior=None if is_by_layer else self.prior,
            solver=self.solver,
            members=self.members,
            options=jbrnn.Options(
                epochs=self.epochs, tolerance=self.tolerance, patience=self.patience
            ),
        )
        if recipe.is_automatic:
            checks.choice("A kernel that is no jbrnn.kernels.Kernel or None", self.kernel, ["auto"])
            if recipe.describes_a_network or self.solver != "auto":
                recipe = dataclasses.replace(recipe, kernel=None)
        if recipe.kernel is None:
            return recipe
        return dataclasses.replace(recipe, inducing=self.inducing, rank=self.rank)

    def _training_rows(
        self, x: Data, y: Data, sample_weight: Data | None, dtype: Any
    ) -> tuple[Table, np.ndarray, np.ndarray]:
        """Returns the table, y as an array, and the weights."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        table = self._training_table(x, fewest=2)
        y = checks.with_gaps_for_masks(y)
        y = check_array(y, ensure_2d=False, ensure_all_finite=False, input_name="y", dtype=dtype)
        check_consistent_length(table.values, y)
        return table, y, row_weights(sample_weight, len(table))

    def _fit(
        self,
        table: Table,
        y: np.ndarray,
        weights: np.ndarray,
        likelihood: Likelihood | None,
        noise: np.ndarray | None = None,
    ) -> None:
        """Fits numbers, or classes as their positions. An exposure is a position in the table."""
        recipe = self._recipe()
        position = None if likelihood is None else likelihood.exposure_column
        exposure = None if position is None else table.names[position]
        training = Dataset(
            table,
            self._inputs(table, exposure, keep_all=recipe.counts_on_the_columns),
            y.reshape(len(y), -1),
            weights,
            likelihood,
            noise=None if noise is None else noise.reshape(len(y), -1),
            y_is_column=y.ndim > 1,
        )
        with running():
            design = Design.of(training, recipe)
            fitted = TableModel.fit(design, seed=self._seed(), progress=bool(self.verbose))
        self._keep(fitted.model, fitted.encoder)
        if not self._has_column_names:
            layout = dataclasses.replace(self.model_.layout, columns=None)
            self.model_ = dataclasses.replace(self.model_, layout=layout)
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
        table, values, weights = self._training_rows(X, y, sample_weight, np.float64)
        variances = known_noise.checked(noise, y, weights, None)
        remedy = "Fill it in, or leave the row out by giving it 0 in sample_weight."
        checks.check_finite("y", values, None, remedy, weights > 0)
        likelihood = self._checked(table, values, weights)
        known = None if variances is None else np.array(variances, float)
        self._fit(table, values, weights, likelihood, known)
        return self

    def predict(self, X: Data, return_std: bool = False) -> Any:
        """Returns the mean of y, and with `return_std` also its deviation, noise included."""
        if return_std:
            predictive = self._predictive(X)
            return predictive.mean, predictive.std
        rows = self._rows(X)
        with running():
            return self._fitted.mean(rows)

    def predict_interval(self, X: Data, level: float = 0.95) -> tuple[Any, Any]:
        """Returns the ends of the central interval that holds y with this probability."""
        predictive = self._predictive(X)
        with running():
            return blocks.interval(predictive, level)

    @property
    def _given(self) -> Any:
        if isinstance(self.likelihood, str):
            return LIKELIHOODS.get(self.likelihood)
        return self.likelihood

    def _checked(self, table: Table, y: np.ndarray, weights: np.ndarray) -> Likelihood | None:
        """Returns the likelihood, once the rows are known to suit it. The fit sorts them."""
        if self.likelihood is None:
            return None if self.nu is None else StudentT(self.nu)
        if self.nu is not None:
            raise ValueError("nu chooses Student's t. Pass either that or likelihood.")
        if isinstance(self.likelihood, str):
            checks.choice("likelihood", self.likelihood, LIKELIHOODS)
        likelihood = self._given
        if isinstance(likelihood, Classes):
            raise ValueError("For classes, use BRNNClassifier or BRNNOrdinal.")
        exposure = likelihood.exposure_column
        if exposure is not None:
            (position,) = columns.positions("exposure", exposure, len(table.names), table.names)
            likelihood = likelihood.replace(exposure=position)
        likelihood.check_host_rows(table.values, y, weights)
        return likelihood


class _Classifier(ClassifierMixin, _Network):
    def fit(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """`sample_weight` counts rows: 2 is the row twice, and 0 leaves it out."""
        table, cells, weights = self._training_rows(X, y, sample_weight, None)
        cells = column_or_1d(cells, warn=True)
        is_counted = weights > 0
        is_missing = labels.cells_of(cells)[1] & is_counted
        if is_missing.any():
            raise ValueError(
                f"y holds NaN, or no class, at row {is_missing.argmax()}. Fill it in, or leave the "
                "row out by giving it 0 in sample_weight."
            )
        if cells.dtype.kind == "f":
            checks.check_finite("y", cells, None, "That is no class.", is_counted)
        self.classes_ = self._classes(cells[is_counted])
        if len(self.classes_) < 2:
            raise ValueError("y has only one class among the rows that count. It needs two.")
        order = self._order(y)
        self._columns = np.argsort(order)  # Of the model's probabilities, for each of classes_.
        codes = np.zeros(len(table))
        codes[is_counted] = self._columns[np.searchsorted(self.classes_, cells[is_counted])]
        names = labels.Labels.of(self.classes_[order]).values
        likelihood = dataset.for_classes(names, ordered=isinstance(self, BRNNOrdinal))
        self._fit(table, codes, weights, likelihood)
        return self

    def predict_log_proba(self, X: Data) -> np.ndarray:
        probabilities: Any = self._predictive(X)
        return probabilities.log_probs[:, self._columns]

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

    def _order(self, y: Data) -> np.ndarray:
        """Returns the positions in `classes_` of the model's classes."""
        return np.arange(len(self.classes_))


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
        unknown = set(cells.tolist()) - set(self.order)
        if unknown:
            raise ValueError(f"y holds {unknown.pop()!r}, which is not in order={self.order}.")
        return np.unique(np.array(list(self.order)))

    def _is_recoded(self, cells: np.ndarray) -> bool:
        """Wrappers such as `cross_val_predict` pass each label's position among the sorted ones."""
        assert self.order is not None
        present = set(cells.tolist())
        are_codes = cells.dtype.kind in "iu" and present <= set(range(len(self.order)))
        return are_codes and not present <= set(self.order)

    def _order(self, y: Data) -> np.ndarray:
        known = self.classes_.tolist()
        declared = getattr(y, "dtype", None)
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
        return order
