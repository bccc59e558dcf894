"""The form for many rows: the kernel's part is a linear model of its values at M inducing rows.

Its features are Phi = K(x, Z) U', for K(Z, Z)^-1 = U'U, and their weights v have the variance
`gain`, or that of their block of `levels`. With the sites' precisions T, each output factorizes
P = diag(1 / gain) + Phi' T Phi, and the steps see the Schur complement of P. All of it is sums
over rows.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import kernels, lm
from jbrnn.brnn.epoch import Iterate
from jbrnn.brnn.marginal import counting, levels, sites
from jbrnn.brnn.marginal.base import Marginal, Posterior, Revision, by_output
from jbrnn.brnn.marginal.sites import Belief, Sites
from jbrnn.brnn.problem import Hyperparameters
from jbrnn.brnn.process import Process
from jbrnn.core import columns, device, linalg, rows, scaling
from jbrnn.core.jacobian import Block, Jacobian
from jbrnn.core.rows import Rows
from jbrnn.kernels.terms import times
from jbrnn.likelihoods import Gaussian, Noise
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.lm.problem import Linear

T = TypeVar("T")

_SHARES = 1.0, 0.7, 0.5, 0.25, 0.1, 0.02  # Of a round's step.
_CALIBRATION_ROWS = 2048
_FEWEST_OTHERS = 256


class State(NamedTuple):
    """The fit at the end of the last round, which the sites are taken at."""

    gain: Array  # (c,)
    v: Array  # (q, M)
    params: Array
    root: Array | None  # Of v's covariance, where the sites need it.
    objective: Array
    due: Array
    level_gains: Array | None = None  # Of each block of `levels`, (blocks, c).

    @property
    def gains(self) -> Array:
        """The variance of v in each block, (blocks, c)."""
        if self.level_gains is None:
            return self.gain[None]
        return jnp.vstack([self.gain, self.level_gains])


class Factor(NamedTuple):
    state: State
    root: Array  # P^-1 = root' root, (q, M, M)
    log_det: Array
    gamma: Array  # (q,)
    shares: Array  # Each direction's part in gamma, (q, M).
    errors: object  # Those of the state's fit.


class Row(NamedTuple):
    """What `rows.x` holds within a round. Whatever is None is computed when it is needed."""

    x: Array
    cross: Array | None  # K(x, Z), (n, c, M)
    belief: Belief | None = None
    sites: Sites | None = None


class Inducing(Marginal):
    """`terms` has been learned on a sample. A revision moves only a factor for each block."""

    z: Array
    whitener: Array  # U, (c, M, M)
    v: Array  # Of the sample's fit.
    cross: Array | None = None  # Kept where it fits the device.
    gram: Array | None = None  # Phi' diag(weights) Phi, which serves all rounds for normal noise.

    def prepared(self, *, keep: bool) -> Self:
        problem = self.replace(cross=self._each(self._cross)) if keep else self
        if (
            self.config.likelihood != Gaussian()
            or self.config.has_gaps
            or self.rows.noise is not None
        ):
            return problem
        return problem.replace(gram=problem._gram(lambda part: part.weights[None]))

    def first(self, params: Array, beta: Array) -> State:
        q, size = self.v.shape
        root = None if self.gram is not None else jnp.zeros_like(self.v, shape=(q, size, size))
        gain, due = jnp.ones_like(self.terms.scales[0]), jnp.full((), self.round_length, jnp.int32)
        if not self.is_warm:  # The sample's fit had no network.
            params = params.at[: self.unravel.size].set(0)
        blocks = levels.block_of_each_term(self.terms).max()
        level_gains = jnp.tile(gain, (blocks, 1)) if blocks else None
        return State(gain, self.v, params, root, jnp.zeros_like(self.count), due, level_gains)

    @property
    def is_calibrated(self) -> bool:
        """Variational sites do not say what the belief would be without a row."""
        return super().is_calibrated and self.config.likelihood == Gaussian()

    def leaves_out_levels(self) -> Array:
        """Returns whether any row's level of a `Factor` is in no inducing row."""
        factors = [k for k in self.terms.factors if isinstance(k, kernels.Factor)]

        def term(part: Rows) -> Array:
            is_missing = jnp.zeros_like(part.weights, bool)
            for factor in factors:
                codes, known = (columns.take(x, factor.columns) for x in (part.x.x, self.z))
                is_missing |= ~jnp.all(codes[:, None] == known[None], axis=2).any(axis=1)
            return jnp.sum(jnp.where(is_missing, part.weights, 0))

        return self._total(term) > 0 if factors else jnp.zeros((), bool)

    def conditioned(self, hyper: Hyperparameters) -> Self:
        state, likelihood = hyper.kernel, self.config.likelihood
        noise = self.noise_at(state.params)._replace(beta=hyper.beta)

        def by_row(part: Rows) -> tuple[Belief, Sites]:
            belief = self._belief(state, part)
            return belief, sites.at(likelihood, belief, part, noise)

        def factorized(gram: Array, prior: Array) -> linalg.Inverse:
            return linalg.invert(gram, 1 / prior, linalg.jitter(jnp.diagonal(gram)))

        row = Row(self.rows.x, self.cross, *self._each(by_row))
        problem = self.replace(rows=self.rows._replace(x=row))
        if self.gram is None:
            gram = problem._gram(lambda part: _sites(part).precision.T)
        else:
            gram = 2 * hyper.beta.reshape(-1, 1, 1) * self.gram
        root, shares, log_det = by_output(factorized, gram, self._prior(state))
        errors = problem._total(lambda part: self.fitted(part.x.belief.mean, part, noise).aux)
        factor = Factor(state, root, log_det.sum(), shares.sum(1), shares, errors)
        return problem.replace(factor=factor)

    def revision(self, params: Array, hyper: Hyperparameters) -> Revision:
        old, likelihood, gamma = hyper.kernel, self.config.likelihood, self.factor.gamma
        params, beta, moves = self.polished(params, hyper), hyper.beta, ~self.is_held
        noise, (v, value) = self.noise_at(params)._replace(beta=beta), self._solved(params)
        reached = params
        if not isinstance(likelihood, Continuous):
            reached, v = self._searched(params, v, hyper)
        if likelihood.learns_beta and self.rows.noise is None:
            errors = self._fitted(reached, v, noise).aux
            used = gamma.reshape(beta.shape) if beta.ndim else gamma.sum()
            most = 1e8 / jnp.where(self.spread.scale > 0, self.spread.scale, 1) ** 2
            new = jnp.minimum(likelihood._next_beta(beta, errors, used, self.observations), most)
            beta = jnp.where(moves & (new > 0) & jnp.isfinite(new), new, beta)
        if len(noise.thresholds):
            assert isinstance(likelihood, Classes)
            sums = functools.partial(sites.threshold_sums, likelihood, noise=noise, tilted=False)
            at = old._replace(params=reached, v=v, root=None)
            border = self._total(
                lambda part: sums(part.x.belief._replace(mean=self._belief(at, part).mean), part)
            )
            thresholds = sites.next_thresholds(noise.thresholds, *border)
            params = params.at[self.unravel.size :].set(thresholds)
        gains = jnp.where(moves, self._next_gains(old, v), old.gains)
        objective = value - self.at(hyper).log_normalizer(hyper.alpha)
        state = old._replace(
            gain=gains[0],
            level_gains=None if old.level_gains is None else gains[1:],
            v=v,
            params=params.at[: self.unravel.size].set(reached[: self.unravel.size]),
            root=None if old.root is None else (old.root + self.factor.root) / 2,  # Or it swings.
            objective=objective,
        )
        settled = abs(objective - old.objective) < 0.02 * self.tolerance
        return Revision(params, hyper._replace(beta=beta, kernel=state), settled)

    def result(self, last: Iterate) -> tuple[Array, Hyperparameters]:
        """Steps on approximate sites count only as far as a revision has checked them."""
        params, hyper = last.result
        is_exact = isinstance(self.config.likelihood, Continuous)
        return params if is_exact else hyper.kernel.params, hyper

    def posterior(self, params: Array, hyper: Hyperparameters, inverse: lm.Inverse) -> Posterior:
        state, v = hyper.kernel, self._solved(params)[0]
        v = v if isinstance(self.config.likelihood, Continuous) else state.v
        prior = self._prior(state)
        spread = by_output(
            linalg.triangle_times, self.factor.root, self.whitener / prior[:, :, None]
        )
        cross = self._total(lambda part: self._linear(params, part).loss.aux[1])
        some = rows.sample(self._plain_rows, self.config.sample)
        missed = (
            some.weights @ self._missed(some._replace(x=Row(some.x, None))) / some.weights.sum()
        )
        variances = self.terms.scales * state.gains[levels.block_of_each_term(self.terms)]
        process = Process(
            terms=dataclasses.replace(self.terms, variances=variances),
            x=self.z,
            weights=self._weights(v / prior),
            coupling=spread.mT @ self._half_solved(cross),
            root=self.whitener / jnp.sqrt(prior)[:, :, None],
            spread=spread,
            missed=missed * state.gain if self.rows.noise is None else 0 * missed,
            calibration=jnp.ones_like(hyper.beta),
            share=self.counting.share,
            offset=self.offset,
            beta=hyper.beta,
        )
        noise, beta = self.noise_at(params), hyper.beta
        if self.is_calibrated:
            left_out, data = self._left_out(process, params, inverse.covariance)
            effective = len(self.terms.logs()) / self.count
            process, beta = self.calibrated(process, left_out, data, noise, effective)
        gamma = self.factor.gamma.sum() + inverse.effective.sum()
        return Posterior(process, self._fitted(params, v, noise), gamma, beta)

    def kernel_mean(self, params: Array) -> tuple[Array, Array]:
        return self.z, self._weights(self._solved(params)[0])

    def loss(self, params: Array) -> lm.Loss:
        return lm.Loss(self._solved(params)[1], self.factor.errors)

    def _loss(self, params: Array, part: Rows) -> lm.Loss:
        """With v as in the state, which is near its optimum, so that little cancels."""
        f = self.network(params, part.x.x)
        return self._about_state(f, part)[0]

    def _linear(self, params: Array, part: Rows) -> Linear:
        f, jacobian = self.network_linearized(params, part.x.x)
        (value, pull), residuals = self._about_state(f, part)
        root = _sites(part).root[:, :, None]
        cross = self._transposed(part, root**2 * jacobian.dense())
        return self.bordered(jacobian.mix(root.__mul__), residuals, lm.Loss(value, (pull, cross)))

    def _completed(self, linearization: lm.Linearization) -> lm.Linearization:
        value, (pull, cross) = linearization.loss
        half, value = self._halfway(value, pull)
        cross = self._half_solved(cross).reshape(half.size, -1)
        curvature = linearization._curvature
        complement = curvature.matrix - cross.T @ cross  # type: ignore[attr-defined]
        # Products with K are whitened only after they have been added up, which magnifies their
        # rounding. With a smooth kernel and slight noise, that can exceed the complement itself.
        prior = linearization.precision[: len(complement)]
        rounding = linalg.enough_jitter(complement + jnp.diag(prior), curvature.diagonal())
        matrix = complement + jnp.diag(rounding)
        return dataclasses.replace(
            linearization,
            loss=lm.Loss(value, self.factor.errors),
            _curvature=dataclasses.replace(curvature, matrix=matrix),  # type: ignore[type-var]
            _scores=linearization._scores.at[0].add(-half.ravel() @ cross),
        )

    def _prior(self, state: State) -> Array:
        """Returns the variance of each entry of v, (c, M)."""
        return state.gains[levels.block_of_each_row(self.terms, len(self.z))].T

    def _next_gains(self, old: State, v: Array) -> Array:
        """Returns MacKay's update of each block's variance, (blocks, c)."""
        blocks = levels.block_of_each_row(self.terms, len(self.z))
        members = np.equal.outer(np.arange(len(old.gains)), blocks).astype(v.dtype)

        def by_block(values: Array) -> Array:
            return members @ values.reshape(len(old.gain), -1, len(blocks)).sum(axis=1).T

        gains = by_block(v**2) / by_block(self.factor.shares)
        gains = jnp.where(jnp.isfinite(gains), jnp.clip(gains, 1e-4, 1e2), old.gains)
        if isinstance(self.config.likelihood, Classes):  # Separable ones would have no limit.
            return gains.at[0].set(old.gain)
        return gains

    def _half_solved(self, values: Array) -> Array:
        """Returns P's root times U times values, (q, M, k)."""
        whitened = by_output(linalg.triangle_times, self.whitener, values)
        return by_output(linalg.triangle_times, self.factor.root, whitened)

    def _left_out(
        self, process: Process, params: Array, covariance: lm.Covariance
    ) -> tuple[Belief, Rows]:
        """Returns the belief at each row of a sample without that row, and the sample.

        A new row is never an inducing row, so those count only if there are hardly any others.
        """
        data = rows.sample(self._plain_rows, _CALIBRATION_ROWS)
        f, jacobian = self.network_linearized(params, data.x)
        part = process.at(self.x_scaling, data.x)
        jacobian = Jacobian((Block(slopes=jacobian.dense() + part.slopes),))
        variance = jnp.diagonal(covariance._of_outputs(jacobian) + part.covariance, 0, 1, 2)
        belief = Belief(f + part.mean, variance)
        whole = data._replace(weights=counting.weight_of_equals(data, self._plain_rows))
        site = sites.at(self.config.likelihood, belief, whole, self.noise_at(params))
        mean, variance = sites.cavity(belief, site, self.counting.observations(whole.weights))
        marks, inducing = rows.fingerprints(data.x), rows.fingerprints(self.z)
        others = jnp.where((marks[:, None] == inducing[None]).any(axis=1), 0, data.weights)
        weights = jnp.where(jnp.count_nonzero(others) >= _FEWEST_OTHERS, others, data.weights)
        return Belief(mean, variance + part.missed), data._replace(weights=weights)

    @property
    def _chunk(self) -> int:
        """Enough rows that a sum of M x M costs little beside its product."""
        width = len(self.offset) * (self.unravel.size + 2 * len(self.z)) * self.z.dtype.itemsize
        return max(1024, device.chunk_rows(width))

    def _about_state(self, f: Array, part: Rows) -> tuple[lm.Loss, Array]:
        own = _sites(part)
        residuals = own.whitened(f + self._part(self.factor.state.v, part))
        pull = self._transposed(part, (own.root * residuals)[:, :, None])[:, :, 0]
        return lm.Loss(jnp.sum(residuals**2) / 2 + own.constant.sum(), pull), residuals

    def _halfway(self, value: Array, pull: Array) -> tuple[Array, Array]:
        """P's root times the slope in v, and the loss once v has moved to its optimum."""
        v, gain = self.factor.state.v, self._prior(self.factor.state)
        slope = by_output(jnp.matmul, self.whitener, pull) - v / gain
        half = by_output(jnp.matmul, self.factor.root, slope)
        return half, value + (jnp.sum(v**2 / gain) - jnp.sum(half**2)) / 2

    def _solved(self, params: Array) -> tuple[Array, Array]:
        """The best v for these weights, and the loss there."""
        half, value = self._halfway(*super().loss(params))
        return self.factor.state.v + by_output(jnp.matmul, half, self.factor.root), value

    def _searched(self, params: Array, v: Array, hyper: Hyperparameters) -> tuple[Array, Array]:
        """The best point on the way to these, by the loss that the sites stand in for."""
        state, noise = hyper.kernel, self.noise_at(params)._replace(beta=hyper.beta)
        shares = jnp.asarray(_SHARES, v.dtype)
        weights = state.params[None] + shares[:, None] * (params - state.params)[None]
        vs = state.v[None] + shares[:, None, None] * (v - state.v)[None]

        def term(part: Rows) -> Array:
            def loss(own: tuple[Array, Array]) -> Array:
                f = self.network(own[0], part.x.x) + start + own[1] * change
                belief = part.x.belief._replace(mean=f)
                return sites.expected_loss(self.config.likelihood, belief, part, noise)

            start, change = self._part(state.v, part), self._part(v - state.v, part)
            return jax.lax.map(loss, (weights, shares))

        penalties = jnp.sum(vs**2 / self._prior(state)[None], axis=(1, 2))
        penalties += weights**2 @ self.at(hyper).precision
        best = jnp.nanargmin(self._total(term) + penalties / 2)
        return weights[best], vs[best]

    def _fitted(self, params: Array, v: Array, noise: Noise) -> lm.Loss:
        def term(part: Rows) -> lm.Loss:
            f = self.network(params, part.x.x)
            return self.fitted(f + self._part(v, part), part, noise)

        return self._total(term)

    def _belief(self, state: State, part: Rows) -> Belief:
        mean = self.network(state.params, part.x.x) + self._part(state.v, part)
        if state.root is None:
            return Belief(mean, 0 * mean)
        spread = by_output(linalg.triangle_times, state.root, self._features(part))
        return Belief(mean, jnp.sum(spread**2, axis=1).T)

    def _gram(self, precision: Callable[[Rows], Array]) -> Array:
        def term(part: Rows) -> Array:
            roots = scaling.root(precision(part))
            return by_output(
                lambda a, r: linalg.folded_gram(a.T * r[:, None]), self._features(part), roots
            )

        return linalg.unfolded(self._total(term))

    def _cross(self, part: Rows) -> Array:
        if part.x.cross is not None:
            return part.x.cross
        return self.terms.matrix(self.features(part.x.x), self.features(self.z)).swapaxes(0, 1)

    def _features(self, part: Rows) -> Array:
        """Phi', (c, M, n)"""
        return by_output(linalg.triangle_times, self.whitener, self._cross(part).transpose(1, 2, 0))

    def _missed(self, part: Rows) -> Array:
        """The prior variance that the inducing rows do not account for, (n, c)."""
        kept = jnp.sum(self._features(part) ** 2, axis=1)
        whole = self.terms.total(self.terms.diagonals(self.features(part.x.x)))
        return jnp.maximum(whole - kept, 0).T

    def _weights(self, v: Array) -> Array:
        return by_output(jnp.matmul, v, self.whitener)

    def _part(self, v: Array, part: Rows) -> Array:
        return times(self._cross(part).swapaxes(0, 1), self._weights(v))

    def _transposed(self, part: Rows, values: Array) -> Array:
        """K(Z, x) values: (n, q, k) gives (q, M, k)."""
        if (cross := self._cross(part)).shape[1] > 1:
            return jnp.einsum("nqm,nqk->qmk", cross, values)
        return jnp.einsum("nqk,nm->qkm", values, cross[:, 0]).mT

    @property
    def _rows(self) -> Rows:
        x = self.rows.x
        return self.rows if isinstance(x, Row) else self.rows._replace(x=Row(x, self.cross))

    @property
    def _plain_rows(self) -> Rows:
        return self._rows._replace(x=self._rows.x.x)

    def _each(self, value: Callable[[Rows], T]) -> T:
        return rows.each(value, self._rows, chunk=self._chunk)

    def _total(self, term: Callable[[Rows], T]) -> T:
        return rows.total(term, self._rows, chunk=self._chunk)


def _sites(part: Rows) -> Sites:
    """Chunks overlap, and the rows that have been counted then have weight 0."""
    return jax.tree.map(lambda a: rows.mask(a, part.weights), part.x.sites)
