"""What a fit returns."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import lm
from jbrnn.core import trees
from jbrnn.core.checks import Names
from jbrnn.core.layout import Layout
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.core.warping import Units
from jbrnn.inference.history import History
from jbrnn.kernels import covariances
from jbrnn.kernels.base import Kernel, Sum
from jbrnn.kernels.terms import Terms
from jbrnn.latent.posterior import LatentPosterior
from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.noise import Noise
from jbrnn.networks import fixed
from jbrnn.networks.additive import Additive
from jbrnn.networks.dense import Dense, Layers
from jbrnn.networks.network import MeanFunction
from jbrnn.posterior.calibration import Calibration
from jbrnn.priors.partition import Partition


@pytree
class LinearAlternative:
    """Ridge regression, which a plain network is compared with at the end of its fit.

    A compiled program's result has one structure, whichever of the two wins. So the network's model
    carries this, with zeros in it unless it `is_chosen`. The other fields are a `Model`'s.

    Attributes:
        choice: 1 if it is chosen, and else 0. It is an int32, so that all of a model is numbers.
    """

    choice: Array
    params: Layers
    alpha: dict[str, Array]
    occam: Array
    shift: Array | None
    covariance: lm.Covariance
    partition: Partition = static()

    @property
    def is_chosen(self) -> Array:
        return self.choice.astype(bool)


@pytree
class SecondMember:
    """The automatic model's second member, which has the network inside its kernel.

    Attributes:
        model: It has the first one's units and likelihood, and no second member of its own.
        weight: Its part of the outputs' mean and of their variance, from 0 to 1.
        narrowing: What multiplies the variances of numbers, since two errors partly cancel.
        held_out_errors: Those of the first member, the second and both together, (3,). They are
            RMSEs for normal noise, in standard deviations if y has several columns, and otherwise
            mean losses.
    """

    model: "Model"
    weight: Array
    narrowing: Array
    held_out_errors: Array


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
        ridge: For a plain network, ridge regression in its place, if that `is_chosen`.
        capacity, room: After `condition` with a capacity, that number, and how many more rows fit.
            The room is None in a model whose shapes do not depend on its rows.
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
    ridge: LinearAlternative | None = None
    capacity: int | None = static(default=None)
    room: Array | None = None

    # The rest is the package's own, and may change in any release.
    occam: Array  # The Occam precision of the last steps, (m,).
    shift: Array | None  # From the weights' mode to their posterior mean, where those differ.
    covariance: lm.Covariance  # That of the weights.
    count: Array  # The training rows' total weight.
    offset: Array | None = None  # A constant that is added to the outputs, (q,).
    latent: LatentPosterior | None = None
    noise_correlation: Array | None = None  # Between correlated outputs, (q, q).
    variance_error_factor: Array | None = None  # As in `Conclusion.variance_errors`.
    calibration: Calibration | None = None
    second: SecondMember | None = None
    input_range: Scaling | None = None  # It maps the scaled training rows onto [-1, 1].
    residual_correlation: Array | None = None  # Between a plain network's neighbouring rows.
    dtype: np.dtype = static()  # It outlives a load without x64, which casts the arrays.
    mean_function: MeanFunction = static()
    likelihood: Likelihood = static()
    partition: Partition = static()
    standardize: bool | str = static(default=True)
    members: int = static(default=1)
    layout: Layout = static(default=Layout())
    beaten_network: str | None = static(default=None)  # What ridge regression has replaced.

    @property
    def columns(self) -> Names:
        """The inputs' names, if x was a data frame."""
        return self.layout.columns

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The classes' labels, in the order of their probabilities."""
        if self.layout.classes is None:
            return None
        return self.layout.classes.values

    @property
    def neurons(self) -> tuple[int, ...] | dict[str, tuple[int, ...]] | None:
        """The built-in network's hidden layers, by group if it has groups."""
        network = fixed.bare(self.mean_function)
        if isinstance(network, Additive):
            return {part.name: part.network.neurons for part in network.parts}
        if isinstance(network, Dense):
            return network.neurons
        return None

    @property
    def kernel(self) -> dict[str, Kernel] | None:
        """Each term's kernel by name, with what it has learned, in scaled units."""
        terms = self.terms
        kernels: dict[str, Kernel] = {}
        for name, positions in terms.by_name().items():
            summands = tuple(
                terms.kernels[t].replace(variance=terms.variances[..., t, :].mean(axis=-1))
                for t in positions
            )
            kernels[name] = summands[0] if len(summands) == 1 else Sum(summands)
        return kernels or None

    @property
    def variances(self) -> dict[str, Array]:
        """Each kernel term's by name, and for numbers the "noise", in the squared units of y.

        With several outputs each is a matrix, (outputs, outputs). For other likelihoods they are
        in the units of the outputs, such as log odds.
        """
        matrices = []
        if self.latent is not None:
            scaled = self.terms.variances
            if self.calibration is not None:
                scaled = scaled * self.calibration.inflation.reshape(*self.status.shape, 1, -1)
            matrices.append(covariances.joined(scaled, self.terms.correlations))
        if self.likelihood.has_additive_noise:
            noise = 1 / (2 * self.beta.reshape(*self.status.shape, -1))
            matrices.append(covariances.joined(noise, self.noise_correlation)[..., None, :, :])
        if not matrices:
            return {}
        namespace = np if isinstance(self.beta, np.ndarray) else jnp
        by_name = self.by_term(namespace.concatenate(matrices, axis=-3)[..., None])
        return {name: _squeezed(values[..., 0]) for name, values in by_name.items()}

    @property
    def variance_errors(self) -> dict[str, Array] | None:
        """The standard errors of `variances`, from the average information.

        Only exact kernel terms of your own choice have them.
        """
        if self.variance_error_factor is None:
            return None
        factors = self.by_term(self.variance_error_factor)
        return {name: _squeezed((a**2).sum(axis=-1) ** 0.5) for name, a in factors.items()}

    def __repr__(self) -> str:
        fields = trees.shown(self, "status", "epochs", "gamma", "log_evidence")
        terms = "".join(f" + {name}" for name in self.terms.by_name())
        return f"Model({self.mean_function}{terms}, {fields})"

    # The rest is the package's own, and may change in any release.

    @property
    def terms(self) -> Terms:
        """The kernel terms, of which there may be none."""
        if self.latent is None:
            return Terms()
        return self.latent.terms

    @property
    def inputs(self) -> int:
        """p"""
        return self.x_scaling.scale.shape[-1]

    @property
    def outputs(self) -> int:
        """q"""
        return self.mean_function.outputs

    @property
    def targets(self) -> int:
        """How many columns y has."""
        return math.prod(self.rmse.shape[self.status.ndim :])

    @property
    def size(self) -> int:
        """How many weights the posterior is over, m."""
        return self.occam.shape[-1]

    @property
    def noise(self) -> Noise:
        return Noise(self.beta, self.thresholds)

    @property
    def is_automatic(self) -> bool:
        """Whether it is the automatic model, without random effects."""
        return self.calibration is not None and not self.calibration.beside_effects

    @property
    def inflation(self) -> Array | float:
        return 1.0 if self.calibration is None else self.calibration.inflation

    @property
    def sharpness(self) -> Array | float:
        """What multiplies one member's outputs, (n, q)."""
        return 1.0 if self.calibration is None else self.calibration.sharpness.reshape(1, -1)

    @property
    def weight_scale(self) -> Array | float:
        return 1.0 if self.calibration is None else self.calibration.weight_scale

    @property
    def rows_at_once(self) -> int:
        """The fewest new rows that should be predicted together."""
        return 0 if self.latent is None else self.latent.rows_at_once

    @property
    def fitted_beta(self) -> Array:
        return self.beta if self.calibration is None else self.calibration.fitted_beta

    def by_term(self, values: Any) -> dict[str, Array]:
        """Adds up scaled values for each kernel and any noise, (T, c, c, k), in y's units."""
        positions = self.terms.by_name()
        if self.likelihood.has_additive_noise:
            positions["noise"] = [values.shape[-4] - 1]
            scale = self.y_scaling.scale.reshape(*self.status.shape, 1, -1, 1, 1)
            values = scale * values * scale.swapaxes(-3, -2)
        return {
            name: values[..., neighbours[0] : neighbours[-1] + 1, :, :, :].sum(axis=-4)
            for name, neighbours in positions.items()
        }

    def as_ridge_regression(self) -> "Model":
        """Returns the linear model that the network has been compared with."""
        assert self.ridge is not None
        return dataclasses.replace(
            self,
            params=self.ridge.params,
            alpha=self.ridge.alpha,
            occam=self.ridge.occam,
            shift=self.ridge.shift,
            covariance=self.ridge.covariance,
            partition=self.ridge.partition,
            mean_function=Dense((), self.outputs),
            beaten_network=str(self.mean_function) if self.neurons else None,
            ridge=None,
        )

    def without_ridge_regression(self) -> "Model":
        """Returns the network's own model."""
        return dataclasses.replace(self, ridge=None)


def _squeezed(matrices: Array) -> Array:
    if matrices.shape[-1] == 1:
        return matrices[..., 0, 0]
    return matrices
