"""What stays fixed during a fit, and the objective F that it defines."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn.brnn.curvature import Curvature, Form, Linear, Posterior
from jbrnn.brnn.likelihoods.base import Likelihood, Misfit, Noise
from jbrnn.brnn.priors import Prior
from jbrnn.core import device, rows
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.networks.network import Architecture


@dataclasses.dataclass(frozen=True)
class Spec:
    """The model, apart from any numbers. `unravel` turns the flat theta into the parameters."""

    network: Architecture
    likelihood: Likelihood
    prior: Prior
    unravel: Callable[[Array], PyTree]

    def misfit(self, theta: Array, noise: Noise, data: Rows) -> Misfit:
        def term(part: Rows) -> Misfit:
            outputs = self.network.apply(self.unravel(theta), part.x)
            return self.likelihood.misfit(outputs, part.y, part.weights, noise)

        # Outputs take little room, and slicing copies the rows.
        return rows.total(term, data, chunk=device.chunk_rows(32))

    def linear(self, theta: Array, noise: Noise, data: Rows) -> Linear:
        outputs, jacobian = self.network.linearize(self.unravel(theta), data.x)
        local = self.likelihood.local(outputs, data.y, data.weights, noise)
        misfit = self.likelihood.misfit(outputs, data.y, data.weights, noise)
        return Linear(jacobian.mix(local.whiten), local.sides, misfit, local.cuts)

    def occam(self, theta: Array, effective: Array) -> Array:
        return ravel_pytree(self.network.occam(self.unravel(theta), self.unravel(effective)))[0]


class Units(NamedTuple):
    """The maps from the user's units to the fit's."""

    x: Scaling
    y: Scaling

    def apply(self, raw: Rows, likelihood: Likelihood) -> Rows:
        """Rows as the loop takes them, with zeros in those of weight 0."""
        weights = raw.weights
        x, y = (
            rows.mask(scaling.apply(rows.mask(values, weights)), weights)
            for scaling, values in ((self.x, raw.x), (self.y, raw.y))
        )
        return raw._replace(x=x, y=likelihood.targets(raw._replace(y=y)))


@pytree
class Problem:
    spec: Spec = static()
    data: Rows
    validation: Rows | None
    count: Array  # n
    units: Units
    form: Form

    def misfit(self, theta: Array, noise: Noise) -> Misfit:
        return self.spec.misfit(theta, noise, self.data)

    def curvature(self, theta: Array, noise: Noise) -> Curvature:
        return self.form.curvature(lambda part: self.spec.linear(theta, noise, part), self.data)

    def exact(self) -> "Problem":
        return dataclasses.replace(self, form=self.form.exact())

    def log_evidence(
        self, theta: Array, alpha: Array, beta: Array, misfit: Misfit, posterior: Posterior
    ) -> Array:
        """Laplace's approximation, for y in scaled units."""
        objective = misfit.loss + self.spec.prior.penalty(theta, alpha)
        normalizer = self.spec.likelihood.log_normalizer(beta, self.count)
        return normalizer - objective - posterior.log_det / 2

    def log_unit(self) -> Array:
        """How much lower one row's log density is in y's own units than in scaled ones."""
        return jnp.sum(jnp.log(self.units.y.scale))

    def rmse(self, misfit: Misfit) -> Array:
        return self.units.y.scale * jnp.sqrt(misfit.error / self.count)
