"""What the exact form and the form with inducing rows share.

Their epochs come in rounds. A round factorizes the kernel's matrix, runs a few epochs on the
network's weights with it, and then revises the kernel, the noise and the sites.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import lm
from jbrnn.brnn import evidence, variance_profile
from jbrnn.brnn.epoch import Iterate
from jbrnn.brnn.marginal import calibrating
from jbrnn.brnn.marginal.counting import Counting
from jbrnn.brnn.marginal.sites import Belief
from jbrnn.brnn.problem import Hyperparameters, Problem
from jbrnn.brnn.process import Process, inputs
from jbrnn.core import device, rows, status, trees, warping
from jbrnn.core.jacobian import Jacobian
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods import Gaussian, Noise
from jbrnn.lm.problem import Linear
from jbrnn.networks import fixed
from jbrnn.priors.partition import FIXED

T = TypeVar("T")

OFF = 1e12  # The alpha of weights that are switched off.
ROUND = 5  # Epochs of a network between revisions, each of which costs about as much as them all.


class Revision(NamedTuple):
    params: Array
    hyper: Hyperparameters
    settled: Array


class Posterior(NamedTuple):
    process: Process
    loss: lm.Loss  # The likelihood's own, at the posterior's mean.
    gamma: Array
    beta: Array  # For predictions.


class Marginal(Problem):
    """`hyper.kernel` is its state, which has `due`: the epoch at which the round ends."""

    terms: Terms
    counting: Counting
    offset: Array  # The best constant outputs, (q,), which the rest is added to.
    log_slope: Array  # The mean log slope of y's transform, over the rows and any validation rows.
    is_warm: bool
    factor: Any  # None until it is `conditioned`. It has a `log_det` and a `gamma`.

    @abc.abstractmethod
    def first(self, params: Array, beta: Array) -> PyTree:
        """The first state."""

    @abc.abstractmethod
    def conditioned(self, hyper: Hyperparameters) -> Self:
        """The problem of one round."""

    @abc.abstractmethod
    def revision(self, params: Array, hyper: Hyperparameters) -> Revision: ...

    @abc.abstractmethod
    def posterior(
        self, params: Array, hyper: Hyperparameters, inverse: lm.Inverse
    ) -> Posterior: ...

    @abc.abstractmethod
    def kernel_mean(self, params: Array) -> tuple[Array, Array]:
        """Scaled rows, and each output's weights on them, (q, M), as a `Process` has them."""

    @property
    def is_held(self) -> Array:
        return jnp.asarray(self.evidence.hold) > 0

    @property
    def round_length(self) -> int:
        return ROUND if self.has_network else 1

    def revised(self, now: Iterate) -> Iterate:
        """Ends the round, unless it was cut short. Without a network, settling ends the fit."""
        old, due = now.optimizer, now.hyper.kernel.due
        params, hyper, settled = self.revision(old.params, now.hyper)
        stalled = old.status == Status.STALLED  # Under the next kernel, a step may well succeed.
        ends = stalled | ((old.status == Status.RUNNING) & (old.steps >= due))
        due = jnp.where((due > 0) | settled, old.steps + self.round_length, 0)
        ending = status.first(
            [(settled & (not self.has_network), Status.CONVERGED)], Status.RUNNING
        )
        optimizer = old._replace(params=params, status=ending, mu=jnp.where(stalled, 1, old.mu))
        hyper = hyper._replace(kernel=hyper.kernel._replace(due=due))
        optimizer, hyper = trees.where(ends, (optimizer, hyper), (old, now.hyper))
        return now._replace(optimizer=optimizer, hyper=hyper)

    @property
    def is_calibrated(self) -> bool:
        return self.terms.are_calibrated and self.rows.noise is None

    def calibrated(
        self, process: Process, left_out: Belief, data: Rows, noise: Noise, effective: Array
    ) -> tuple[Process, Array]:
        """Returns the process and the beta to predict with, after `calibrating`, unless held."""
        likelihood = self.config.likelihood
        if likelihood == Gaussian() and fixed.columns_of(self.config.network):
            data = calibrating.without_undetermined_cells(left_out, data)
        capped = calibrating.without_dominant_rows(data)
        data = trees.where(self.counting.are_copies, capped, data)
        factor, beta = calibrating.from_rows_left_out(likelihood, left_out, data, noise, effective)
        factor = jnp.where(self.is_held, 1, factor)
        beta = jnp.where(self.is_held, noise.beta, beta)
        if likelihood != Gaussian():
            return dataclasses.replace(process, calibration=factor), beta
        widened = left_out._replace(variance=factor.reshape(1, -1) * left_out.variance)
        profile = variance_profile.fit(self.terms, widened, data, beta, is_held=self.is_held)
        if self.terms.automatic:
            return dataclasses.replace(process, calibration=factor, profile=profile), beta
        # A mixed model reports REML's variances, so its predictions alone are widened.
        widening = calibrating.mean_ratio((widened, beta), (left_out, noise.beta), data)
        profile = dataclasses.replace(
            profile,
            constant=profile.constant + jnp.log(widening),
            known=profile.known / factor.ravel(),
        )
        return dataclasses.replace(process, profile=profile), noise.beta

    def result(self, last: Iterate) -> tuple[Array, Hyperparameters]:
        return last.result

    def polished(self, params: Array, hyper: Hyperparameters) -> Array:
        """With all that has a flat prior at its optimum, which damped steps only approach."""
        if self.has_network and FIXED not in self.partition.shapes:
            return params
        linearization = self.method.solver.linearize(self.at(hyper), params)
        held = self.partition.precision(self.switched_off(hyper.alpha))
        held = jnp.pad(jnp.where(held < OFF, 0, OFF * held), (0, len(params) - len(held)))
        return params + linearization._solve(held)

    def switched_off(self, alpha: Array) -> Array:
        """The alphas under which only what has a flat prior is left."""
        return self.with_flat(jnp.full_like(alpha, OFF))

    def outputs(self, params: Array, x: Array) -> Array:
        z, weights = self.kernel_mean(params)
        mean = Process.mean_of(self.terms, inputs(self.x_scaling, z), weights)
        return self.network(params, x) + mean(inputs(self.x_scaling, x))

    def network(self, params: Array, x: Array) -> Array:
        return self.offset[None] + self.config.network.apply(self.unravel(params), x)

    def network_linearized(self, params: Array, x: Array) -> tuple[Array, Jacobian]:
        f, jacobian = self.config.network.linearize(self.unravel(params), x)
        return self.offset[None] + f, jacobian

    def fitted(self, f: Array, data: Rows, noise: Any) -> lm.Loss:
        """The likelihood's loss at these outputs, with squared errors that are y's own."""
        value, errors = self.loss_at(f, data, noise)
        if isinstance(units := self.y_scaling, warping.Logged):
            apart = (units.invert(f) - units.invert(data.y)) / units.scale.reshape(1, -1)
            squared = rows.sums(apart**2, data.weights).reshape(errors.squared.shape)
            errors = errors._replace(squared=squared, for_beta=errors.squared)
        return lm.Loss(value, errors)

    def bordered(self, jacobian: Jacobian, residuals: Array, loss: lm.Loss) -> Linear:
        """The steps leave any thresholds alone. A revision moves them."""
        if not (r := len(self.noise.thresholds)):
            return Linear(jacobian, residuals[:, :, None], loss)
        sides = jnp.pad(residuals[:, :, None], ((0, 0), (0, 0), (0, r)))
        zeros = jnp.zeros_like(residuals, shape=r)
        return Linear(jacobian, sides, loss, (jnp.diag(zeros + 1), zeros))

    def features(self, x: Array) -> PyTree:
        return self.terms.features(inputs(self.x_scaling, x))

    @property
    def tolerance(self) -> Array:
        """The rise in log evidence that counts as progress: `Options.tolerance`, for all rows."""
        stopping = self.method.stopping
        return self.count * (stopping.tolerance if isinstance(stopping, evidence.Plateau) else 1e-3)

    @property
    def has_constant(self) -> bool:
        return not (self.has_network or self.terms.automatic)

    @property
    def log_unit(self) -> Array:
        return super().log_unit + self.log_slope[0]

    @property
    def validation_log_slope(self) -> Array:
        return self.log_slope[1]

    def log_normalizer(self, alpha: Array) -> Array:
        return super().log_normalizer(alpha) - self.factor.log_det / 2

    @property
    def other_gamma(self) -> Array:
        return self.factor.gamma.sum()

    @property
    def moves_beta(self) -> bool:
        return False

    @property
    def _by_output(self) -> bool:
        return False


def fields(problem: Problem) -> dict[str, Any]:
    return {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}


def by_output(function: Callable[..., T], *arrays: Array) -> T:
    """Maps over the outputs' axis. An array with one entry there serves all of them."""
    count = max(map(len, arrays))

    def one(index: Array | int) -> T:
        return function(*(a[index if len(a) > 1 else 0] for a in arrays))

    if count == 1:
        return jax.tree.map(lambda a: a[None], one(0))
    if device.on_cpu():
        return lax.map(one, jnp.arange(count, dtype=jnp.int32))
    shared = [None if len(a) == 1 else 0 for a in arrays]
    return jax.vmap(function, shared)(*(a[0] if len(a) == 1 else a for a in arrays))
