"""What a fit returns."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn.process import CoupledProcess, Process
from jbrnn.core import checks
from jbrnn.core.checks import Data, Names
from jbrnn.core.labels import Labels
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree, pytree, shown, static
from jbrnn.core.warping import Units
from jbrnn.kernels import Kernel, Sum
from jbrnn.kernels.covariances import joined
from jbrnn.likelihoods import Heteroscedastic, Likelihood, Noise
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.lm import Covariance
from jbrnn.networks.additive import Additive
from jbrnn.networks.dense import Dense
from jbrnn.networks.fixed import bare
from jbrnn.networks.network import Architecture
from jbrnn.priors.partition import Partition


@pytree
class History:
    """One entry for each epoch up to the limit, (epochs,). Those after the last epoch repeat it.

    With several outputs, `rmse` and `beta` are (epochs, outputs).

    Attributes:
        objective: What the step minimised, at the accepted weights.
        rmse: The error on the training rows after the step, in y's units.
        log_evidence: The log evidence before the step.
        alpha, beta, gamma, mu: Their values after the epoch. Where each input has an alpha, this
            is their geometric mean.
        trials: How many damped steps the epoch tried.
        validation: Minus the mean log-likelihood of the validation rows, if there are any.
    """

    objective: Array
    rmse: Array
    log_evidence: Array
    alpha: dict[str, Array]
    beta: Array
    gamma: Array
    mu: Array
    trials: Array
    validation: Array | None = None

    @classmethod
    def blank(
        cls, groups: Sequence[str], dtype: np.dtype, shape: tuple[int, ...] = ()
    ) -> "History":
        """Zeros, for one output and no validation rows."""
        zeros = jnp.zeros(shape, dtype)
        fields: dict[str, Any] = {field.name: zeros for field in dataclasses.fields(cls)}
        fields |= {"alpha": dict.fromkeys(groups, zeros), "trials": jnp.zeros(shape, jnp.int32)}
        return dataclasses.replace(cls(**fields), validation=None)


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the user's data was arranged. It stays outside the compiled fit."""

    columns: Names = None
    y_is_column: bool = False
    classes: Labels | None = None
    outputs: Names = None  # The names of y's columns, if it has several.

    def in_order(self, y: Data) -> Data:
        return checks.in_order("y", y, self.outputs, len(self.outputs)) if self.outputs else y

    def cells_in_order(self, observed: Any, y: Data) -> Any:
        """A mask that is like y, or None, with its columns as `in_order` has y's."""
        names = checks.column_names(y)
        if observed is None or not self.outputs or not set(self.outputs) <= set(names or ()):
            return observed
        return observed[:, np.array([(names or ()).index(name) for name in self.outputs])]


@pytree
class Model:
    """A fitted network and its posterior, as a pytree. An ensemble's arrays have a leading axis.

    Attributes:
        params: The weights, which map scaled inputs to scaled outputs.
        alpha: Each prior group's alpha, by name, in scaled units.
        beta: The noise has variance 1 / (2 beta), in scaled units. A scalar, or (outputs,).
        gamma: The effective number of parameters.
        log_evidence: The log marginal likelihood of y in its own units. Higher is better.
        epochs: How many epochs ran.
        status: Why the fit stopped: an int32 that equals a `jbrnn.Status`.
        history: Its values by epoch.
        rmse: The error on the training rows, in y's units. A scalar, or (outputs,).
        x_scaling, y_scaling: A `center` and a `scale`, with `apply` to go into scaled units and
            `invert` to come back.
        relevance: With `prior="input"`, `kernel="auto"` or a length for each input, the output's
            root-mean-square slope along each input, in scaled units, (p,).
        thresholds: Those between ordered classes, (k - 1,). It is empty for other likelihoods.
    """

    params: PyTree
    alpha: dict[str, Array]
    beta: Array
    gamma: Array
    log_evidence: Array
    epochs: Array
    status: Array
    history: History
    rmse: Array
    x_scaling: Units
    y_scaling: Units
    relevance: Array | None
    thresholds: Array
    _occam: Array
    _shift: Array | None  # From the mode to the posterior's mean, where they differ.
    _count: Array
    _covariance: Covariance
    _process: Process | None = None
    _range: Scaling | None = None  # Maps the training rows, scaled, onto [-1, 1].
    _pattern: Array | None = None  # The correlation of a plain network's neighbouring residuals.
    _dtype: np.dtype = static()  # Outlives a load without x64, which casts the arrays.
    _network: Architecture = static()
    _likelihood: Likelihood = static()
    _prior: Partition = static()
    _standardize: bool | str = static(default=True)
    _members: int = static(default=1)
    _layout: Layout = static(default=Layout())

    @property
    def columns(self) -> Names:
        """The inputs' names, if x was a data frame."""
        return self._layout.columns

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The classes' labels, in the order of their probabilities."""
        return None if self._layout.classes is None else self._layout.classes.values

    @property
    def neurons(self) -> tuple[int, ...] | dict[str, tuple[int, ...]] | None:
        """The built-in network's hidden layers, by group if it has groups."""
        if isinstance(network := bare(self._network), Additive):
            return {part.name: part.network.neurons for part in network.parts}
        return network.neurons if isinstance(network, Dense) else None

    @property
    def variances(self) -> dict[str, Array]:
        """Each kernel term's by name, and for numbers the "noise", in the squared units of y.

        With several outputs each is a matrix, (outputs, outputs). For other likelihoods they are
        in the units of the outputs, such as log odds.
        """
        each, is_number = [], isinstance(self._likelihood, Continuous)
        if (process := self._process) is not None:
            factor = process.calibration.reshape(*self.status.shape, 1, -1) if is_number else 1
            each.append(joined(factor * process.terms.scales, process.terms.correlations))
        if is_number:
            noise = 1 / (2 * self.beta.reshape(*self.status.shape, -1))
            each.append(joined(noise, self._noise_correlation)[..., None, :, :])
        if not each:
            return {}
        stacked = (np if isinstance(self.beta, np.ndarray) else jnp).concatenate(each, axis=-3)
        return {name: _squeezed(a[..., 0]) for name, a in self._by_name(stacked[..., None]).items()}

    @property
    def variance_errors(self) -> dict[str, Array] | None:
        """The standard errors of `variances`, from the average information.

        Only exact kernel terms of your own choice have them.
        """
        if self._process is None or self._process.errors is None:
            return None
        roots = self._by_name(self._process.errors)
        return {name: _squeezed((a**2).sum(axis=-1) ** 0.5) for name, a in roots.items()}

    def _by_name(self, values: Any) -> dict[str, Array]:
        """From scaled values for each kernel and any noise, (terms, c, c, k), to y's units."""
        named = self._process.terms.by_name() if self._process else {}
        if isinstance(self._likelihood, Continuous):
            named["noise"] = [values.shape[-4] - 1]
            unit = self.y_scaling.scale.reshape(*self.status.shape, 1, -1, 1, 1)
            values = unit * values * unit.swapaxes(-3, -2)
        return {k: values[..., own[0] : own[-1] + 1, :, :, :].sum(-4) for k, own in named.items()}

    @property
    def _noise_correlation(self) -> Array | None:
        return self._process.correlation if isinstance(self._process, CoupledProcess) else None

    @property
    def kernel(self) -> dict[str, Kernel] | None:
        """Each term's kernel by name, with what it has learned, in scaled units."""
        if self._process is None:
            return None
        terms = self._process.terms
        kernels = [
            kernel.replace(variance=terms.scales[..., i, :].mean(-1))
            for i, kernel in enumerate(terms.kernels)
        ]
        parts = {name: tuple(kernels[i] for i in own) for name, own in terms.by_name().items()}
        return {name: own[0] if len(own) == 1 else Sum(own) for name, own in parts.items()}

    @property
    def _is_number(self) -> bool:
        """Whether the first outputs are y's means, in scaled units."""
        return isinstance(self._likelihood, Continuous | Heteroscedastic)

    @property
    def _inflation(self) -> Array | float:
        """What the automatic model has multiplied all variances by."""
        is_number = isinstance(self._likelihood, Continuous)
        return self._process.calibration if self._process and is_number else 1.0

    @property
    def _sharpness(self) -> Array | float:
        """What it multiplies the means of the classes' outputs by."""
        are_classes = isinstance(self._likelihood, Classes)
        return self._process.calibration if self._process and are_classes else 1.0

    @property
    def _fitted_beta(self) -> Array:
        return self._process.beta if self._process else self.beta

    @property
    def _noise(self) -> Noise:
        return Noise(self.beta, self.thresholds)

    @property
    def _targets(self) -> int:
        """How many columns y has."""
        return math.prod(self.rmse.shape[self.status.ndim :])

    def __repr__(self) -> str:
        fields = shown(self, "status", "epochs", "gamma", "log_evidence")
        terms = "".join(
            f" + {name}" for name in (self._process.terms.by_name() if self._process else ())
        )
        return f"Model({self._network}{terms}, {fields})"


def _squeezed(matrices: Array) -> Array:
    return matrices[..., 0, 0] if matrices.shape[-1] == 1 else matrices


def members(model: Model, name: str = "model") -> int:
    """How many members a model has. Refuses anything but one fit's result."""
    if not isinstance(model, Model):
        raise ValueError(
            f"{name} must be the result of a fit by jbrnn.fit, not a {type(model).__name__}. Other "
            "results go to xcm.predict, baselines.predict or upscale.apply."
        )
    checks.held(model._dtype)
    if model._members > 1 and model.status.shape == (model._members,):
        return model._members
    checks.single(model.status, name)
    return 1


def by_member(model: Model) -> Model:
    """The model with a leading axis for its members, also if there is only one."""
    return model if model.status.ndim else jax.tree.map(lambda a: a[None], model)
