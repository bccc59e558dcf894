"""The interface of a likelihood, and all that follows from it by automatic differentiation.

    y      A row's target, (c,).
    f      The model's outputs for it, (q,).
    loss   Minus the log-likelihood, less any part that `log_normalizer` holds.

A fit asks a likelihood for four things: the loss and its quadratic model by Fisher's scoring, the
update of beta, sites for a latent term, and the predictive distribution.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jbrnn import linalg
from jbrnn.core import checks, numerics, rows, scaling
from jbrnn.core.checks import Data
from jbrnn.core.labels import Labels
from jbrnn.core.layout import Layout
from jbrnn.core.parts import Part
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaler, Scaling
from jbrnn.core.trees import PyTree
from jbrnn.core.warping import Units
from jbrnn.likelihoods import from_density
from jbrnn.likelihoods.expectation_propagation import DAMPING
from jbrnn.likelihoods.noise import Errors, Noise, OutputPosterior, Quadratic, ThresholdScore
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.likelihoods.predictive.compound import NODES, Compound
from jbrnn.likelihoods.sites import Marginals, Sites, floored
from jbrnn.linalg.jacobian import identities

_HALVINGS = 24  # Of a row's step, at most.
_NEWTON_STEPS = 12  # For the best constant.


class Likelihood(Part):
    """How one row's target y, (c,), scatters about the network's outputs f, (q,).

    A subclass gives `log_prob` and `mean`, and gets y in its own units. Its fields are compiled in.

    Attributes:
        learns_beta: Whether the evidence sets `noise.beta`, which grows as the noise falls.
    """

    learns_beta: ClassVar[bool] = False

    # Whether y is f plus noise of scale 1 / sqrt(2 beta), and whether that noise is normal.
    has_additive_noise: ClassVar[bool] = False
    has_normal_noise: ClassVar[bool] = False
    # Whether y's mean needs only the outputs' mean, and not their covariance.
    has_plug_in_mean: ClassVar[bool] = False
    # Whether the fit knows how much y varies in its units.
    has_known_scale: ClassVar[bool] = False
    # Whether the loss falls without end as the outputs grow, for rows that can be separated.
    is_separable: ClassVar[bool] = False
    # How a summary gives beta. Additive noise also has its `scale` in y's `units`.
    beta_in_words: ClassVar[str] = "{beta}"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        replaced = {"log_prob", "mean", "information", "std", "cdf"}.intersection(vars(cls))
        if replaced and cls.has_closed_forms() and not cls.__module__.startswith("jbrnn."):
            raise TypeError(
                f"The built-in likelihoods use closed forms in place of {min(replaced)}. Let "
                f"{cls.__name__} subclass jbrnn.likelihoods.Likelihood itself."
            )
        if not callable(cls.outputs):
            raise TypeError("outputs is a method: def outputs(self, columns): return 2")

    def __str__(self) -> str:
        return type(self).__name__

    @abc.abstractmethod
    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        """Returns the log density of y: of each column, (c,), or of all together."""

    @abc.abstractmethod
    def mean(self, f: Array, noise: Noise) -> Array:
        """Returns the mean of y, (c,)."""

    def outputs(self, columns: int) -> int:
        """Returns q, for a y of c columns."""
        return columns

    def information(self, y: Array, f: Array, noise: Noise) -> Array:
        """Returns the Fisher information about f, (q, q).

        The default is the curvature where y is at its mean, which is exact in an exponential
        family. An output with no curvature there, such as a scale, takes its squared score.
        """
        mean = self.mean_vector(f, noise)
        possible = self._possible_target(f, noise)

        def hessian_at(y: Array) -> Array:
            return jax.hessian(self.total_log_prob, 1)(y, f, noise)

        hessian, to_the_mean = jax.jvp(hessian_at, [possible], [mean - possible])
        curvature = -hessian - jnp.where(jnp.any(possible != mean), to_the_mean, 0)
        is_curved = (jnp.diagonal(curvature) > 0) & jnp.isfinite(jnp.diagonal(curvature))
        squared_scores = jnp.diag(jax.grad(self.total_log_prob, 1)(y, f, noise) ** 2)
        return jnp.where(is_curved[:, None] & is_curved[None], curvature, squared_scores)

    def std(self, f: Array, noise: Noise) -> Array:
        """Returns y's standard deviation, (c,). The default is computed from the density."""
        return from_density.std(self, f, noise)

    def cdf(self, y: Array, f: Array, noise: Noise) -> Array:
        """Returns each column's probability of y or less, (c,), by default from the density."""
        return from_density.tails(self, f, noise)(y, -1)

    # The rest is what a fit asks. The built-in likelihoods have closed forms for it.

    @classmethod
    def has_closed_forms(cls) -> bool:
        """Returns whether the loss is computed otherwise than from `log_prob`."""
        return cls.loss_of_rows is not Likelihood.loss_of_rows

    def mean_vector(self, f: Array, noise: Noise) -> Array:
        """Returns `mean`, with a scalar as (1,)."""
        return jnp.atleast_1d(self.mean(f, noise))

    def total_log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        """Returns the log density of all of a row's columns."""
        log_probs = self.log_prob(y, f, noise)
        checks.shaped(f"{self}.log_prob", log_probs, y.shape, ())
        return jnp.sum(log_probs)

    def regression_on_score(self, f: Array, noise: Noise) -> Array:
        """Returns J I^-1, (c, q), for the mean's Jacobian J and the information I."""
        jacobian = jax.jacfwd(self.mean_vector)(f, noise)
        information = _definite(self.information(self._possible_target(f, noise), f, noise))
        return linalg.solve_each(information[None], jacobian.T[None])[0].T

    def least_std(self, f: Array, noise: Noise) -> Array:
        """Returns the Cramer-Rao bound on `std`, (c,), which an exponential family attains."""
        jacobian = jax.jacfwd(self.mean_vector)(f, noise)
        return numerics.safe_sqrt(jnp.sum(jacobian * self.regression_on_score(f, noise), axis=1))

    def recorded_std(self, f: Array, noise: Noise) -> Array:
        """Returns the deviation that files know a likelihood by: its own, or else the bound."""
        if type(self).std is Likelihood.std:
            return self.least_std(f, noise)
        return self.std(f, noise)

    # The targets

    @property
    def exposure_column(self) -> Any:
        """The column of x that y's mean is in proportion to, or None."""
        return None

    @property
    def threshold_count(self) -> int:
        """How many thresholds follow the mean function's weights."""
        return 0

    def with_classes_of(self, y: Data, weights: Data | None) -> tuple[Self, Labels | None]:
        """Returns the likelihood as a fit takes it, and the labels of any classes in y."""
        return self, None

    def check_host_rows(self, x: Data, y: Data, weights: Data | None) -> None:
        """Refuses rows that are not possible, if the host has them."""
        return None

    def y_scaling_of(self, scaler: Scaler, data: Rows) -> Scaling:
        """Returns the units that y is fitted in. `scaler` is the fit's for ordinary numbers."""
        return scaling.identity(data.y, data.weights)

    def encoded_targets(self, raw: Rows, y_scaling: Units) -> Array:
        """Returns y as the other methods take it, (n, c), with zeros in the rows of weight 0."""
        y = rows.mask(y_scaling.apply(rows.mask(raw.y, raw.weights)), raw.weights)
        return y.reshape(len(y), -1)

    def possible_rows(self, raw: Rows) -> Array | None:
        """Returns which rows are possible, where that is known before the fit."""
        return None

    def output_offsets(self, y_scaling: Units, x: Array) -> Array | float:
        """Returns what the outputs for unscaled rows lack of the f that `mean` takes."""
        return 0.0

    # The loss, for outputs (n, q) and weights (n,)

    def first_noise(self, data: Rows) -> Noise:
        """Returns the likelihood's parameters at the start of a fit."""
        return Noise(jnp.ones((), data.y.dtype), jnp.zeros(0, data.y.dtype))

    def log_normalizer(self, beta: Array, n: Array) -> Array:
        """Returns the log-likelihood plus the loss, as far as the outputs do not move that."""
        return jnp.zeros_like(n)

    def omitted_loss(self, errors: Errors, beta: Array) -> Array | float:
        """Returns any part of minus the log-likelihood that the outputs move and the loss omits."""
        return 0.0

    def loss_of_rows(
        self, f: Array, y: Array, weights: Array, noise: Noise
    ) -> tuple[Array, Errors]:
        """Returns the rows' total loss and their errors."""
        f, y, means = self._within_support(f, y, weights, noise)

        def loss(beta: Array) -> Array:
            by_row = jax.vmap(self.total_log_prob, (0, 0, None))
            return -weights @ by_row(y, f, noise._replace(beta=beta))

        def derivative_in_log_beta(beta: Array) -> Array:
            return jax.jvp(loss, [beta], [beta])[1]

        derivatives = None
        if self.learns_beta:
            derivatives = jnp.stack(jax.jvp(derivative_in_log_beta, [noise.beta], [noise.beta]))
        squared = jnp.squeeze(rows.sums((y - means) ** 2, weights))
        return loss(noise.beta), Errors(squared, derivatives)

    def loss_by_row(self, f: Array, data: Rows, noise: Noise) -> Array:
        """Returns each row's loss, (n,)."""

        def of_row(f: Array, y: Array, weight: Array) -> Array:
            return self.loss_of_rows(f[None], y[None], weight[None], noise)[0]

        return rows.mask(jax.vmap(of_row)(f, data.y, data.weights), data.weights)

    def quadratic_model(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        """Returns the loss near f, with the Fisher information as its curvature."""
        f, y, _ = self._within_support(f, y, weights, noise)
        scores = jax.vmap(jax.grad(self.total_log_prob, 1), (0, 0, None))(y, f, noise)
        information = jax.vmap(self.information, (0, 0, None))(y, f, noise)
        checks.shaped(f"{self}.information", information[0], (f.shape[1], f.shape[1]))
        information = jax.vmap(_definite)(information)
        factors = numerics.safe_sqrt(weights)[:, None, None] * linalg.cholesky_each(information).mT
        residuals = factors @ linalg.solve_each(information, scores[:, :, None])
        return Quadratic(lambda values: factors @ values, residuals)

    def next_beta(self, beta: Array, errors: Errors, gamma: Array, n: Array) -> Array:
        """Returns MacKay's update of beta, for gamma effective parameters and n targets.

        This is a Newton step towards where the loss falls by gamma / 2 for each unit of log beta.
        """
        assert errors.for_beta is not None
        derivative, curvature = errors.for_beta
        excess = derivative + gamma / 2
        ratio = jnp.where(curvature > 0, 1 - excess / curvature, 2 ** -jnp.sign(excess))
        return beta * jnp.maximum(ratio, 0.1)

    def explains_nothing(
        self, loss: Array, errors: Errors, data: Rows, noise: Noise, center: Array
    ) -> Array:
        """Returns whether a fit explains less of y than a parameter would by chance."""
        _, variance = rows.moments(data.y, data.weights, data.axis)
        return jnp.all(errors.squared >= (rows.count(data.weights, data.axis) - 0.5) * variance)

    # Sites. The default is Laplace's, and their state is the marginals that they are taken at.

    def local_expansion(self, f: Array, data: Rows, noise: Noise) -> tuple[Array, Array, Array]:
        """Returns the information's diagonal and the score, both (n, q), and each row's loss."""
        quadratic = self.quadratic_model(f, data.y, data.weights, noise)
        factors = quadratic.whiten(identities(f, f.shape[1]))
        score = jnp.sum(factors * quadratic.rhs[:, :, :1], axis=1)
        return jnp.sum(factors**2, axis=1), score, self.loss_by_row(f, data, noise)

    def local_sites(self, marginals: Marginals, data: Rows, noise: Noise) -> Sites:
        """Returns the sites that follow from the rows' marginals alone."""
        precision, score, loss = self.local_expansion(marginals.mean, data, noise)
        precision = floored(precision, 0, data.weights[:, None])
        return Sites.expanded(marginals.mean, precision, score, loss)

    def expected_loss(self, marginals: Marginals, data: Rows, noise: Noise) -> Array:
        """Returns the loss that `local_sites` have the gradient of."""
        return self.loss_of_rows(marginals.mean, data.y, data.weights, noise)[0]

    def first_site_state(self, prior: Marginals, data: Rows, noise: Noise) -> PyTree:
        """Returns what an exact form keeps of the sites from one round to the next."""
        return prior

    def sites_of_state(self, state: PyTree, data: Rows, noise: Noise) -> Sites:
        """Returns the sites that this state stands for."""
        return self.local_sites(state, data, noise)

    def next_site_state(
        self, state: PyTree, marginals: Marginals, data: Rows, noise: Noise
    ) -> PyTree:
        """Returns the state after a round, whose sites have led to these marginals."""
        return marginals._replace(mean=self._trusted_step(state.mean, marginals.mean, data, noise))

    def recentered(
        self, state: PyTree, thresholds: Array, f: Array, intercept: Array
    ) -> tuple[PyTree, Array]:
        """Returns the sites' state and the thresholds without any shift that y does not show.

        Weights with a flat prior would keep whatever the first rounds have left of such a shift.

        Args:
            f, intercept: What those weights add to the outputs, (n, q), and its constant, (1, q).
        """
        return state, thresholds

    def next_marginals(self, old: Marginals, new: Marginals, data: Rows, noise: Noise) -> Marginals:
        """Returns where to take the next `local_sites`, if those at `old` have led to `new`."""
        mean = self._trusted_step(old.mean, new.mean, data, noise)
        return Marginals(mean, (old.variance + new.variance) / 2)

    def recovered_sites(self, marginals: Marginals, data: Rows, noise: Noise) -> Sites:
        """Returns the sites that an exact form ended with, from its marginals."""
        return self.local_sites(marginals, data, noise)

    def log_predictive(self, marginals: Marginals, data: Rows, noise: Noise) -> Array | None:
        """Returns the rows' log-likelihood under these marginals, if the likelihood has it."""
        return None

    def threshold_score(
        self, marginals: Marginals, data: Rows, noise: Noise, *, are_cavities: bool
    ) -> ThresholdScore:
        """Returns the thresholds' expected score, if the likelihood has thresholds."""
        raise NotImplementedError

    def latent_start(
        self, outputs: int, data: Rows, noise: Noise, y_moments: Scaling
    ) -> tuple[Array, Array]:
        """Returns the best constant outputs, (q,), and a variance for all kernel terms, (c,)."""
        constant = self.best_constant(outputs, data, noise)
        f = jnp.broadcast_to(constant, (len(data.y), outputs))
        sites = self.local_sites(Marginals.at(f), data, noise)
        variance = jnp.sum(sites.whitened_residuals(f) ** 2, axis=0) / sites.precision.sum(axis=0)
        return constant, numerics.positive_or_one(variance)

    def best_constant(self, outputs: int, data: Rows, noise: Noise) -> Array:
        """Returns the outputs, (q,), that fit all rows best, by Newton's steps with halving."""
        zeros = jnp.zeros_like(data.y, shape=(len(data.y), outputs))
        fractions = jnp.asarray(0.5 ** np.arange(16), zeros.dtype)

        def loss(f: Array) -> Array:
            return self.loss_of_rows(zeros + f[None], data.y, data.weights, noise)[0]

        def improve(_: Array, f: Array) -> Array:
            sites = self.local_sites(Marginals.at(zeros + f[None]), data, noise)
            step = sites.shift.sum(axis=0) / sites.precision.sum(axis=0) - f
            candidates = f[None] + fractions[:, None] * step[None]
            return candidates[jnp.nanargmin(jax.vmap(loss)(candidates))]

        return lax.fori_loop(0, _NEWTON_STEPS, improve, zeros[0])

    def noise_on_outputs(self, beta: Array) -> Array | float:
        """Returns the noise's variance on the outputs' scale, (c,), or 0 if it has none there."""
        return 0.0

    # Predictions

    def output_units(self, y_scaling: Units) -> Scaling:
        """Returns the map from the outputs to the units in which they are reported, (1, q)."""
        zeros = jnp.zeros_like(y_scaling.scale, shape=(1, 1))
        return Scaling(zeros, zeros + 1)

    def reported_outputs(self, outputs: int) -> int:
        """Returns how many of the first outputs make up the function behind y."""
        return outputs

    def means_of_rows(self, f: Array, noise: Noise, y_scaling: Units) -> Array:
        """Returns y's mean for each row's outputs, (n, c), after y's affine scaling is undone."""
        return jax.vmap(self.mean_vector, (0, None))(f, noise)

    def numbers_per_summary(self, outputs: int) -> int:
        """Returns about how many numbers a row's predictive distribution is computed with."""
        return 4 * NODES * outputs

    def member_summary(
        self, f: OutputPosterior, noise: Noise, y_scaling: Units
    ) -> tuple[Array, ...]:
        """Returns what `mixed_predictive` needs of one member, as arrays by row."""
        betas = jnp.broadcast_to(noise.beta, len(f.mean))
        return f.mean, linalg.cholesky_each(f.covariance), betas

    def mixed_predictive(self, summaries: Sequence[Array], layout: Layout, c: int) -> Predictive:
        """Returns y's distribution from the summaries, which have a last axis for the members."""
        compound = Compound.of(self, c, *summaries)
        mean = layout.shaped_as_y(compound.mean)
        return dataclasses.replace(compound, mean=mean, std=layout.shaped_as_y(compound.std))

    def has_std(self, columns: int) -> bool:
        """Returns whether y's standard deviation is known, for a y of so many columns."""
        if self.has_closed_forms() or type(self).std is not Likelihood.std:
            return True
        return from_density.has_std(self, columns)

    def require_std(self, columns: int) -> None:
        """Refuses to give y's distribution without that, and names the method to add."""
        if not self.has_std(columns):
            from_density.require_std(self, columns)

    def tails(self, f: Array, noise: Noise) -> Partial:
        """Returns the function from y and a side to the probability beyond y, (c,).

        That is of y or less for the side -1, and of more for the side 1. The function holds all
        the work that does not depend on y.
        """
        if type(self).cdf is Likelihood.cdf:
            return from_density.tails(self, f, noise)
        return Partial(self._tail_by_cdf, f, noise)

    def _tail_by_cdf(self, f: Array, noise: Noise, y: Array, side: int) -> Array:
        below = jnp.atleast_1d(self.cdf(y, f, noise))
        # It may be NaN outside y's support.
        below = jnp.where(jnp.isnan(below), (y > self.mean_vector(f, noise)).astype(y.dtype), below)
        if side > 0:
            return 1 - below
        return below

    def _trusted_step(self, old: Array, new: Array, data: Rows, noise: Noise) -> Array:
        """Moves each row towards `new`, as far as its site at `old` still describes its loss."""
        sites = self.local_sites(Marginals.at(old), data, noise)

        def halve(_: Array, step: Array) -> Array:
            squares = jnp.sum(sites.whitened_residuals(old + step) ** 2, axis=1)
            bound = sites.constant + squares / 2 + data.weights
            is_trusted = self.loss_by_row(old + step, data, noise) <= bound
            return jnp.where(is_trusted[:, None], step, step / 2)

        step = new - old
        if old.shape[1] > 1:  # The sites ignore what the outputs do to each other.
            step *= DAMPING
        return old + lax.fori_loop(0, _HALVINGS, halve, step)

    def _within_support(
        self, f: Array, y: Array, weights: Array, noise: Noise
    ) -> tuple[Array, Array, Array]:
        """Returns f, y and y's means, with values in the rows of weight 0 that cannot give NaN."""
        f = rows.mask(f, weights, 1)
        means = jax.vmap(self.mean_vector, (0, None))(f, noise)
        checks.shaped(f"{self}.mean", means[0], y.shape[1:])
        possible = lax.stop_gradient(jax.vmap(self._possible_target, (0, None))(f, noise))
        return f, jnp.where(weights[:, None] > 0, y, possible), means

    def _possible_target(self, f: Array, noise: Noise) -> Array:
        """Returns the mean, or the nearest whole number if the density is only for those."""
        mean = self.mean_vector(f, noise)
        return jnp.where(jnp.isfinite(self.total_log_prob(mean, f, noise)), mean, mean.round())


def _definite(information: Array) -> Array:
    """Adds enough to the diagonal that the matrix can be factorized and inverted."""
    eps = jnp.finfo(information.dtype).eps
    diagonal = jnp.diagonal(information)
    return information + jnp.diag(jnp.full_like(diagonal, 8 * eps * diagonal.sum() + eps**2))
