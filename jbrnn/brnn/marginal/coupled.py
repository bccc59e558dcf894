"""The exact form for several traits, with a covariance between them for each term and the noise.

`state.logs` holds the parameters of `Matrices`.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.brnn.marginal import newton
from jbrnn.brnn.marginal.base import Posterior, Revision, fields
from jbrnn.brnn.marginal.exact import Exact, Linearized, State
from jbrnn.brnn.marginal.matrices import Matrices
from jbrnn.brnn.marginal.newton import Newton
from jbrnn.brnn.marginal.sites import Belief
from jbrnn.brnn.marginal.traits import Cells, Spectral
from jbrnn.brnn.marginal.whitening import Pooling, Whitening, mixed, reciprocal
from jbrnn.brnn.problem import Hyperparameters
from jbrnn.brnn.process import CoupledProcess
from jbrnn.core import cells, linalg, scaling, trees
from jbrnn.kernels import covariances, priors


class Factor(NamedTuple):
    whitening: Whitening
    correlation: Array  # The noise's.
    constant: Array  # What that adds to the loss.
    log_det: Array
    gamma: Array


class Coupled(Exact):
    matrices: Matrices = dataclasses.field(kw_only=True)
    given: Array = dataclasses.field(kw_only=True)  # The correlations that a held fit keeps.
    spectrum: tuple[Array, Array] | None = None

    @classmethod
    def of(cls, exact: Exact, variance: Array, noise: Array | None) -> "Coupled":
        """Afresh, all matrices start near y's own correlations. `noise` is a model's."""
        terms, unit = exact.terms, jnp.eye(len(variance), dtype=variance.dtype)
        if terms.correlations is None or noise is None:
            y = cells.filled(exact.rows.y - exact.offset[None])
            products = (exact.rows.weights[:, None] * y).T @ y + unit * variance[None]
            first = 0.8 * covariances.split(products)[1] + 0.2 * unit
            given, first = (jnp.stack([a] * (len(terms.kernels) + 1)) for a in (unit, first))
        else:
            given = first = jnp.concatenate([terms.correlations, noise[None]])
        variances = jnp.vstack([terms.scales, 1 / (2 * exact.noise.beta)])
        matrices, roots = Matrices.starting(variances, first, variance, terms.rank)
        lengths = slice(terms.scales.size, -len(variance))
        free = jnp.array([[-jnp.inf], [jnp.inf]], roots.dtype) + 0 * roots.reshape(1, -1)
        known = fields(exact)
        known["start"] = jnp.r_[roots.ravel(), exact.start[lengths]]
        known["bounds"] = jnp.hstack([free, exact.bounds[:, lengths]])
        found = cls(**known, matrices=matrices, given=given)
        if exact.config.cells:
            return found
        root = found._unit_roots
        matrix = root[:, None] * found._kernels[0] * root[None]
        return found.replace(spectrum=linalg.eigenpairs(matrix))

    def first(self, params: Array, beta: Array) -> State:
        logs = self.matrices.with_noise(self.start, 1 / (2 * beta))
        step = Newton.first(self.matrices.values(logs))
        return (
            super().first(params, beta)._replace(logs=logs, newton=step._replace(mu=step.mu / 10))
        )

    def conditioned(self, hyper: Hyperparameters) -> Self:
        lengths = self.matrices.split(hyper.kernel.logs)[1]
        variances, correlations = covariances.split(self.matrices.at(hyper.kernel.logs))
        held = self.terms.scales, self.given
        variances, correlations = trees.where(self.is_held, held, (variances[:-1], correlations))
        terms = self.terms.at(jnp.r_[0 * variances.ravel(), lengths])
        terms = dataclasses.replace(terms, variances=variances, correlations=correlations[:-1])
        problem, weights = self.replace(terms=terms), self.rows.weights
        seen = ~jnp.isnan(self.rows.y) if self.config.has_gaps else hyper.beta[None] > 0
        own = covariances.precision_roots(correlations[-1], seen)
        logs = jnp.log(jnp.where(seen, jnp.diagonal(own, 0, 1, 2), 1)).sum(axis=1)
        own *= jnp.sqrt(2 * hyper.beta)[None, None]
        pooling = Pooling.of(scaling.root(weights)[:, None, None] * own, self.repeats)
        root: Cells | Spectral
        if self.spectrum is None:
            size = min(self.config.cells, math.prod(pooling.by_unit.shape[:2]))
            root = Cells.of(pooling.by_unit, problem._kernels, terms.covariances, size)
        else:
            root = Spectral.of(self.spectrum, own[0], terms.covariances[0])
        rest = correlations[-1], -jnp.sum(weights * logs), root.log_det, root.gamma
        return problem.replace(factor=Factor(Whitening(pooling, root), *rest))

    def revision(self, params: Array, hyper: Hyperparameters) -> Revision:
        state, found = hyper.kernel, self._linearized(params, hyper)
        still = jax.tree.map(jnp.zeros_like, state.newton), state.logs
        step, logs = trees.where(self.is_held, still, self._stepped(state, found))
        noise = jnp.diagonal(self.matrices.at(logs)[-1])
        new = state._replace(
            logs=logs, newton=step, log_evidence=found.log_evidence, rounds=state.rounds + 1
        )
        beta = jnp.where(self.is_held, hyper.beta, 1 / (2 * noise))
        settled = self._is_settled(state, step, found.log_evidence)
        return Revision(
            self.polished(params, hyper), hyper._replace(beta=beta, kernel=new), settled
        )

    def posterior(self, params: Array, hyper: Hyperparameters, inverse: lm.Inverse) -> Posterior:
        (pooling, root), linear = self.factor.whitening, self._linear(params, self.rows)
        found = self._given(linear, inverse.covariance, jnp.zeros_like(inverse.effective))
        changes = self.matrices.changes(hyper.kernel.logs)
        information = self._information(self._moved(found, changes), found)
        rates = self._penalties(hyper.kernel.logs)
        precision = jnp.einsum("ta,tb,tabi,tabj->ij", rates, rates, changes, changes)
        information = information.at[: len(precision), : len(precision)].add(precision)
        errors = newton.errors(information + self._prior(len(information)))
        form: dict[str, Any]
        if isinstance(root, Cells):
            form = {"root": root.expanded(pooling.by_unit)}
        else:
            form = {"mixing": root.mixing, "gains": root.gains}
            form["root"] = (root.vectors.T * self._unit_roots[None])[None]
        process = CoupledProcess(
            **self._of_process(params, hyper, found),
            **form,
            calibration=jnp.ones_like(hyper.beta),
            correlation=self.factor.correlation,
            noise=reciprocal(pooling.by_unit),
            errors=changes @ errors[:, : changes.shape[3]].T,
        )
        loss = self.fitted(self._mean(found.residuals), self.rows, self.noise_at(params))
        hat = self._leverages(found, root.sensitivity(self._kernels, self.terms.covariances).blocks)
        gamma = jnp.trace(hat, 0, 1, 2).sum()
        if not self.is_calibrated:
            return Posterior(process, loss, gamma, hyper.beta)
        left_out = self._without_each_row(found, hat, hyper.beta)
        effective = newton.effective(information, self._prior(len(information)))
        effective /= cells.counts(self.rows).sum()
        noise = self.noise._replace(beta=hyper.beta)
        calibrated, beta = self.calibrated(process, left_out, self.rows, noise, effective)
        return Posterior(calibrated, loss, gamma, beta)

    def _without_each_row(self, found: Linearized, hat: Array, beta: Array) -> Belief:
        """Returns the function's belief at each row's observed cells, given only the other rows.

        A row's whitened residuals r have the covariance I - H, for its block H of the hat matrix.
        Left out, its errors are (I - H)^-1 r, whose covariance is (I - H)^-1.
        """
        whitening = self.factor.whitening
        counts = jnp.where(self.rows.weights > 0, self.rows.weights, 1)[:, None, None]
        noise = covariances.joined(1 / (2 * beta), self.factor.correlation)[None] / counts
        unwhitening = noise @ whitening.pooling.by_row.mT
        residuals = whitening.back(found.residuals[:, :, None]).swapaxes(0, 1)
        unit = jnp.eye(len(beta), dtype=beta.dtype)[None]
        solved = linalg.solve_each(unit - hat, unwhitening.mT)
        errors = (solved.mT @ residuals)[:, :, 0]
        variance = jnp.diagonal(unwhitening @ solved - noise, 0, 1, 2)
        return Belief(cells.filled(self.rows.y) - errors, jnp.maximum(variance, 0))

    def _standardized(self, f: Array) -> Array:
        errors = (cells.filled(self.rows.y) - f).T[:, :, None]
        return mixed(self.factor.whitening.pooling.by_row, errors)

    def _mean(self, residuals: Array) -> Array:
        whitening, beta = self.factor.whitening, self.noise.beta
        own = whitening.back(residuals[:, :, None])
        weighted = mixed(whitening.pooling.by_row, own, transposed=True)[:, :, 0].T
        noise = weighted @ covariances.joined(1 / (2 * beta), self.factor.correlation)
        counts = jnp.where(self.rows.weights > 0, self.rows.weights, 1)
        return cells.filled(self.rows.y) - noise / counts[:, None]

    def _explained(self, jacobian: Array | None, solved: Array | None) -> None:
        return None

    def _stepped(self, state: State, found: Linearized) -> tuple[Newton, Array]:
        (slopes, by_length), changes = self._slopes(found), self.matrices.changes(state.logs)
        slopes += jax.vmap(jnp.diag)(self._penalties(state.logs))
        gradient = jnp.r_[jnp.tensordot(slopes, changes, 3), by_length]
        prior = self._prior(len(gradient))
        gradient += prior @ self.matrices.values(state.logs)
        hessian = self._information(self._moved(found, changes), found) + prior
        room = self._room(state.logs)
        return self.matrices.step(state.newton, state.logs, slopes, gradient, hessian, room)

    def _slopes(self, found: Linearized) -> tuple[Array, Array]:
        """Of minus the log evidence: in each matrix, (terms + 1, q, q), and in the log lengths."""
        whitening, kernels, matrices = self.factor.whitening, self._kernels, self.terms.covariances
        traces, masks, blocks = whitening.root.sensitivity(kernels, matrices)
        # The residuals take from the inverse just as one more of the network's weights would.
        residuals = found.residuals[:, :, None]
        left, right = (whitening.weights(jnp.dstack([a, residuals])) for a in found[1:3])
        by_length = [left[0, 0, :0]]
        traces -= jnp.stack([jnp.einsum("auk,uv,bvk->ab", left, k, right) for k in kernels])
        each = zip(self.terms.kernels, self.inputs, self.pairs, masks, matrices, strict=True)
        for kernel, own, pairs, mask, matrix in each:
            mask -= jnp.einsum("ab,auk,bvk->uv", matrix, left, right)
            by_length.append(
                kernel._slopes(own, pairs, mask, jnp.ones_like(mask[:, :1])).sum((0, 1))
            )
        root, errors = self._roots_of_one_row, whitening.back(residuals)[:, :, 0].T
        inner = linalg.diagonals(self.rows.weights[:, None] + 0 * errors)
        inner -= self._leverages(found, blocks) + errors[:, :, None] * errors[:, None]
        slopes = jnp.concatenate([traces, jnp.sum(root.mT @ inner @ root, axis=0, keepdims=True)])
        return linalg.unfolded(slopes) / 2, jnp.concatenate(by_length) / 2

    def _moved(self, found: Linearized, changes: Array) -> Array:
        """dC a after the noise's root, (q, n, k), for these changes and then for each length."""
        whitening, residuals = self.factor.whitening, found.residuals[:, :, None]
        weights, pooling = whitening.weights(residuals)[:, :, 0], whitening.pooling
        values = jnp.stack([weights @ kernel for kernel in self._kernels])
        moved = [jnp.einsum("tabk,tbu->auk", changes[:-1], values)]
        each = zip(self.terms.kernels, self.inputs, self.pairs, self.terms.covariances, strict=True)
        for kernel, own, pairs, matrix in each:
            moved.append(kernel._slopes(own, pairs, 1.0, weights.T @ matrix).swapaxes(0, 1))
        found_by_row = mixed(pooling.by_row, pooling.repeated(jnp.dstack(moved)))
        root = self._roots_of_one_row
        errors = mixed(root, whitening.back(residuals), transposed=True)[:, :, 0]
        by_noise = mixed(root, jnp.einsum("abk,bn->ank", changes[-1], errors))
        return found_by_row.at[:, :, : changes.shape[3]].add(by_noise)

    def _leverages(self, found: Linearized, blocks: Array) -> Array:
        """Each row's block of the hat matrix, (n, q, q)."""
        whitening = self.factor.whitening
        if (shares := whitening.pooling.shares) is not None:
            blocks = shares @ blocks[whitening.pooling.labels] @ shares.mT
        left, right = (whitening.back(a).swapaxes(0, 1) for a in found[1:3])
        return blocks + left @ right.mT

    def _penalties(self, logs: Array) -> Array:
        """The slope of minus the log prior in each matrix's variances, (terms + 1, q)."""
        total = jnp.diagonal(self.matrices.at(logs).sum(axis=0))
        return jnp.pad(priors.rates(self.terms), (0, 1))[:, None] / total[None]

    def _prior(self, size: int) -> Array:
        """The precision of the lengths' logs, which come last among this many parameters."""
        own = priors.precisions(self.terms, 0, classes=False)[0]
        own = own[self.terms.scales.size :, self.terms.scales.size :]
        return jnp.pad(jnp.asarray(own, self.start.dtype), (size - len(own), 0))

    @property
    def _least_gain(self) -> Array:
        """Common factors that the data does not need creep on for many rounds."""
        if self.matrices.are_free:
            return super()._least_gain
        return 0.01 * len(self.offset) * self.tolerance

    @property
    def _kernels(self) -> list[Array]:
        return self.terms.each(self.inputs, self.inputs, self.pairs)

    @property
    def _roots_of_one_row(self) -> Array:
        counts = jnp.where(self.rows.weights > 0, self.rows.weights, 1)
        return self.factor.whitening.pooling.by_row / jnp.sqrt(counts)[:, None, None]

    @property
    def _unit_roots(self) -> Array:
        """Of each unit's total weight."""
        return Pooling.of(scaling.root(self.rows.weights)[:, None], self.repeats).by_unit[:, 0]

    @property
    def _constant(self) -> Array:
        return self.factor.constant
