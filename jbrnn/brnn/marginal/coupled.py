"""The exact form for several traits, with a covariance between them for each term and the noise.

`state.logs` holds the roots of those matrices, the noise's last, and then the logs of any lengths.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import lm
from jbrnn.brnn.marginal import newton
from jbrnn.brnn.marginal.base import Posterior, Revision, fields
from jbrnn.brnn.marginal.exact import Exact, Linearized, State
from jbrnn.brnn.marginal.newton import UNIT, Newton, Roots
from jbrnn.brnn.marginal.traits import Cells, Spectral
from jbrnn.brnn.marginal.whitening import Pooling, Whitening, mixed, reciprocal
from jbrnn.brnn.problem import Hyperparameters
from jbrnn.brnn.process import CoupledProcess
from jbrnn.core import cells, linalg, scaling, trees
from jbrnn.kernels import covariances, priors

_LEAST = 1e-3  # A root of 0 has no slope, and could never grow again.


class Factor(NamedTuple):
    whitening: Whitening
    correlation: Array  # The noise's.
    constant: Array  # What that adds to the loss.
    log_det: Array
    gamma: Array


class Coupled(Exact):
    units: Array = dataclasses.field(kw_only=True)  # Each matrix's scale, (terms + 1, q).
    least: Array = dataclasses.field(kw_only=True)  # What keeps the noise's from being singular.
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
        own, rounding = (
            1 / (2 * exact.noise.beta[None]),
            max(1e-8, 300 * float(jnp.finfo(unit.dtype).eps)),
        )
        units = jnp.vstack([terms.scales + own, own])
        shares = jnp.vstack([terms.scales, own]) / units
        roots = jnp.sqrt(shares)[:, :, None] * covariances.roots_near(first, terms.rank) / UNIT
        lengths = slice(terms.scales.size, -len(variance))
        free = jnp.array([[-jnp.inf], [jnp.inf]], roots.dtype) + 0 * roots.reshape(1, -1)
        known = fields(exact)
        known["start"] = jnp.r_[roots.ravel(), exact.start[lengths]]
        known["bounds"] = jnp.hstack([free, exact.bounds[:, lengths]])
        found = cls(**known, units=jnp.sqrt(units), least=rounding * variance, given=given)
        if exact.config.cells:
            return found
        root = found._unit_roots
        matrix = root[:, None] * found._kernels[0] * root[None]
        return found.replace(spectrum=linalg.eigenpairs(matrix))

    def first(self, params: Array, beta: Array) -> State:
        roots, lengths = self._parts(self.start)
        noise = jnp.sum((UNIT * roots[-1]) ** 2, axis=1) * self.units[-1] ** 2
        roots = roots.at[-1].divide(jnp.sqrt(2 * beta * noise)[:, None])
        first = Newton.first(self._values(logs := jnp.r_[roots.ravel(), lengths]))
        return (
            super().first(params, beta)._replace(logs=logs, newton=first._replace(mu=first.mu / 10))
        )

    def conditioned(self, hyper: Hyperparameters) -> Self:
        roots, lengths = self._parts(hyper.kernel.logs)
        variances, correlations = covariances.split(self._matrices(roots))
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
        still = jax.tree.map(jnp.zeros_like, (state.newton, state.logs))
        step, change = trees.where(self.is_held, still, self._step_in_roots(state, found))
        logs = state.logs + change
        noise = jnp.diagonal(self._matrices(self._parts(logs)[0])[-1])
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
        changes = self._changes(self._parts(hyper.kernel.logs)[0])
        information = self._information(self._moved(found, changes), found)
        errors = newton.errors(information + self._prior(len(information)))
        form: dict[str, Any] = (
            {"root": root.expanded(pooling.by_unit)}
            if (isinstance(root, Cells))
            else {
                "root": (root.vectors.T * self._unit_roots[None])[None],
                "mixing": root.mixing,
                "gains": root.gains,
            }
        )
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
        return Posterior(process, loss, jnp.trace(hat, 0, 1, 2).sum(), hyper.beta)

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

    def _step_in_roots(self, state: State, found: Linearized) -> tuple[Newton, Array]:
        roots, lengths = self._parts(state.logs)
        (slopes, by_length), changes = self._slopes(found), self._changes(roots)
        gradient = jnp.r_[jnp.tensordot(slopes, changes, 3), by_length]
        prior = self._prior(len(gradient))
        gradient += prior @ self._values(state.logs)
        hessian = self._information(self._moved(found, changes), found) + prior
        # The noise's own log-determinant has this curvature besides, so it never turns singular.
        own, noise = changes[-1], self._matrices(roots)[-1]
        inverse = linalg.solve_each(noise[None], jnp.diag(jnp.ones_like(noise[0]))[None])[0]
        barrier = jnp.einsum("ab,bci,cd,daj->ij", _rising(slopes[-1]), own, inverse, own)
        hessian += jnp.pad(linalg.unfolded(barrier), (0, len(lengths)))
        low, high = self.bounds - state.logs[None]
        room = jnp.stack([jnp.minimum(low, 0), jnp.maximum(high, 0)])

        def bend(slopes: Array) -> Array:
            rising = jax.lax.map(_rising, slopes)
            found = jax.hessian(lambda at: jnp.vdot(rising, self._matrices(at)))(roots)
            return jnp.pad(found.reshape(roots.size, -1), (0, len(lengths)))

        if not self._is_free:
            step = newton.step(
                state.newton, gradient, hessian + bend(slopes), 0 * prior, room, 1e-6
            )
            is_root, moved = np.arange(len(gradient)) < roots.size, state.logs + step.step
            return step, jnp.where(
                is_root & (abs(moved) < _LEAST**2), _LEAST**2, moved
            ) - state.logs
        duals = changes / jnp.sum(changes**2, axis=(0, 1, 2), keepdims=True)
        values, vectors = jax.lax.map(linalg.eigenpairs, roots @ roots.mT)
        point = jnp.r_[jnp.ravel(vectors * jnp.sqrt(values + _LEAST**2)[:, None]), lengths]
        given = Roots(point, self._values, lambda slope: bend(duals @ slope[: duals.shape[3]]))
        room = room.at[:, roots.size :].set(room[:, roots.size :].clip(-1, 1))
        start = self._values(state.logs)
        step, change = newton.bounded_step(
            state.newton, start, gradient, hessian, given, room, 1e-6
        )
        return step, point + change - state.logs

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

    def _parts(self, logs: Array) -> tuple[Array, Array]:
        q, rank = len(self.least), self.terms.rank
        shape = len(self.given), q, rank + (rank < q)
        roots, lengths = jnp.split(logs, [math.prod(shape)])
        return roots.reshape(shape), lengths

    def _matrices(self, roots: Array) -> Array:
        found = covariances.of(UNIT * roots * self.units[:, :, None], self.terms.rank)
        return found.at[-1].add(jnp.diag(self.least))

    def _values(self, logs: Array) -> Array:
        """What a step's quadratic model is in: free matrices' entries, or else the roots."""
        if not self._is_free:
            return logs
        (roots, lengths), (a, b) = self._parts(logs), np.triu_indices(len(self.least))
        unit = UNIT * self.units[:, a] * self.units[:, b]
        return jnp.r_[jnp.ravel(self._matrices(roots)[:, a, b] / unit), lengths]

    def _changes(self, roots: Array) -> Array:
        """The matrices' derivatives in those values, (terms + 1, q, q, k)."""
        if self._is_free:
            unit = UNIT * self.units[:, :, None, None] * self.units[:, None, :, None]
            return unit * covariances.entries(*roots.shape[:2]).astype(roots.dtype)
        found = jax.jacfwd(self._matrices)(roots)
        return found.reshape(*found.shape[:3], roots.size)

    def _prior(self, size: int) -> Array:
        """The precision of the lengths' logs, which come last among this many parameters."""
        own = priors.precisions(self.terms, 0, classes=False)[0]
        own = own[self.terms.scales.size :, self.terms.scales.size :]
        return jnp.pad(jnp.asarray(own, self.start.dtype), (size - len(own), 0))

    @property
    def _is_free(self) -> bool:
        return self.terms.rank == len(self.least)

    @property
    def _least_gain(self) -> Array:
        """Common factors that the data does not need creep on for many rounds."""
        return super()._least_gain if self._is_free else 0.01 * len(self.least) * self.tolerance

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


def _rising(slopes: Array) -> Array:
    """A symmetric matrix without its negative eigenvalues."""
    values, vectors = linalg.eigenpairs(slopes)
    return (vectors * values[None]) @ vectors.T
