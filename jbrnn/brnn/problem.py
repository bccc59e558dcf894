"""What stays fixed during a fit, and the objective F that it defines."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn.brnn.curvature import Curvature, Form, Linear, Posterior
from jbrnn.brnn.dual import Dual
from jbrnn.brnn.likelihoods import Gaussian, Misfit
from jbrnn.brnn.primal import Primal
from jbrnn.brnn.priors import Prior
from jbrnn.core import device, rows
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.networks.network import Architecture

SOLVERS = ("auto", "primal", "dual")


@dataclasses.dataclass(frozen=True)
class Spec:
    """The model, apart from any numbers. `unravel` turns the flat theta into the parameters."""

    network: Architecture
    likelihood: Gaussian
    prior: Prior
    unravel: Callable[[Array], PyTree]

    @classmethod
    def of(cls, network: Architecture, prior: str, params: PyTree) -> "Spec":
        return cls(network, Gaussian(), Prior.of(prior, network, params), ravel_pytree(params)[1])

    def misfit(self, theta: Array, beta: Array, data: Rows) -> Misfit:
        outputs = self.network.apply(self.unravel(theta), data.x)
        return self.likelihood.misfit(outputs, data.y, data.weights, beta)

    def linear(self, theta: Array, beta: Array, data: Rows) -> Linear:
        outputs, jacobian = self.network.linearize(self.unravel(theta), data.x)
        root, residuals = self.likelihood.whiten(outputs, data.y, data.weights, beta)
        misfit = self.likelihood.misfit(outputs, data.y, data.weights, beta)
        return Linear(jacobian.scale_rows(root), residuals, misfit)

    def occam(self, theta: Array, effective: Array) -> Array:
        return ravel_pytree(self.network.occam(self.unravel(theta), self.unravel(effective)))[0]


@pytree
class Problem:
    spec: Spec = static()
    data: Rows  # In scaled units, with zeros in the rows of weight 0.
    count: Array  # n
    x_scaling: Scaling
    y_scaling: Scaling
    form: Form

    def misfit(self, theta: Array, beta: Array) -> Misfit:
        chunk = device.chunk_rows(32)  # Outputs take little room, and slicing copies the rows.
        return rows.total(lambda part: self.spec.misfit(theta, beta, part), self.data, chunk=chunk)

    def curvature(self, theta: Array, beta: Array) -> Curvature:
        return self.form.curvature(lambda part: self.spec.linear(theta, beta, part), self.data)

    def log_evidence(
        self, theta: Array, alpha: Array, beta: Array, misfit: Misfit, posterior: Posterior
    ) -> Array:
        """Laplace's approximation, for y in scaled units."""
        objective = misfit.loss + self.spec.prior.penalty(theta, alpha)
        normalizer = self.spec.likelihood.log_normalizer(beta, self.count)
        return normalizer - objective - posterior.log_det / 2

    def in_own_units(self, log_density: Array) -> Array:
        """Turns a log density of the scaled y into one of y."""
        return log_density - self.count * jnp.log(self.y_scaling.scale)


def choose_form(solver: str, network: Architecture, params: PyTree, x: Array) -> Form:
    """The form with the smaller matrix, unless `solver` names one. Refuses what cannot fit."""
    shapes = jax.eval_shape(network.linearize, params, x)[1]
    n, m = len(x), shapes.parameters
    smaller = "dual" if m > n else "primal"
    solver = smaller if solver == "auto" else solver
    form = Dual if solver == "dual" else Primal
    device.require_memory(
        (form.working_size(shapes) + 2 * x.size) * x.dtype.itemsize,
        f"The {solver} form for {n:,} rows and {m:,} parameters",
        "Use fewer neurons, inputs or rows." if solver == smaller else f'Use solver="{smaller}".',
    )
    return form.prepare(network.linearize(params, x)[1])
