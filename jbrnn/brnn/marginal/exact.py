"""The exact form: the kernel is correlated noise, and the rows are whitened against it.

With the sites' roots R, each output factorizes S = I + R K R, which stays well defined where a site
has no precision. The steps then see the residuals and the Jacobian times W R, for S^-1 = W'W.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn import lm
from jbrnn.brnn import evidence
from jbrnn.brnn.epoch import Iterate
from jbrnn.brnn.marginal import calibrating, newton, sites
from jbrnn.brnn.marginal.base import Marginal, Posterior, Revision, by_output
from jbrnn.brnn.marginal.newton import Newton
from jbrnn.brnn.marginal.repeats import Repeats
from jbrnn.brnn.marginal.sites import Belief, Sites, over
from jbrnn.brnn.marginal.whitening import Blocks, Pooling, Whitening, mixed, reciprocal
from jbrnn.brnn.problem import Hyperparameters
from jbrnn.brnn.process import Process
from jbrnn.core import cells, linalg, trees
from jbrnn.core.jacobian import Block, Jacobian
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.kernels import covariances, priors
from jbrnn.likelihoods import Gaussian
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.lm.problem import Linear
from jbrnn.networks.additive import Additive
from jbrnn.networks.dense import Dense
from jbrnn.networks.fixed import Fixed, bare

_MOST_ALONE = 20  # Rounds before the first epoch.
# The log-likelihood that a network must add: odds of 20 to 1, and more for each weight per row,
# since its linearization has seen all rows.
_MARGIN, _CROWDING = 3.0, 20.0


class State(NamedTuple):
    logs: Array  # The terms'.
    stand_in: Sites | Belief | None  # The classes' sites, or what other sites follow from.
    newton: Newton
    log_evidence: Array  # The last round's,
    score: Array  # and how well it predicted rows left out.
    rounds: Array
    due: Array  # It is 0 while the kernel is learned alone.
    alone: "tuple[State, Array, Array] | None" = None  # As that ended, with beta and thresholds.


class Factor(NamedTuple):
    sites: Sites
    whitening: Whitening
    log_det: Array
    gamma: Array  # (q,)


class Linearized(NamedTuple):
    """The rows' fit, given the best weights of the network's linearization. All is by output."""

    residuals: Array  # Whitened, (q, size).
    jacobian: Array  # Whitened, (q, size, m).
    solved: Array  # That times H^-1.
    explained: Any  # What the weights take off S^-1, (q, U, U).
    log_evidence: Array


class Exact(Marginal):
    """`terms` holds the starting values, except within a round."""

    start: Array  # The logs of the terms' starting values, and then of any noise variances.
    bounds: Array  # On those, (2, size).
    inputs: PyTree  # The units' features.
    pairs: PyTree
    repeats: Repeats | None  # Without them, each row is a unit.
    waits: bool = False  # Whether the network is left out until the first epoch.
    is_sample: bool = False  # It is then left out throughout.

    def first(self, params: Array, beta: Array) -> State:
        likelihood, logs = self.config.likelihood, self.terms.logs()
        mean = jnp.zeros_like(self.rows.weights)[:, None] + self.offset[None]
        stand_in: Sites | Belief | None = Belief(mean, 0 * mean + self.terms.scales.sum(0)[None])
        if isinstance(likelihood, Classes):
            stand_in = sites.first(likelihood, mean, self.rows, self.noise_at(params))
        zero, early = jnp.zeros((), jnp.int32), self.has_network or self.is_sample
        stand_in = None if likelihood == Gaussian() else stand_in
        state = State(
            logs,
            stand_in,
            Newton.first(self.start),
            0 * logs[0],
            0 * logs[0],
            zero,
            zero + int(not early),
        )
        is_ours = isinstance(bare(self.config.network), Dense | Additive)
        is_ours &= not self.partition.improper
        if self.terms.automatic and self.waits and is_ours and not self.is_sample:
            return state._replace(alone=(state, beta, self.noise.thresholds))
        return state

    def result(self, last: Iterate) -> tuple[Array, Hyperparameters]:
        """The automatic model switches its network off unless rows left out gain from it."""
        params, hyper = last.result
        if hyper.kernel.alone is None or last.best is not None:
            return params, hyper
        state, beta, thresholds = hyper.kernel.alone
        off = Hyperparameters(self.switched_off(hyper.alpha), beta, 0 * hyper.occam, state)
        margin = _MARGIN + _CROWDING * self.unravel.size / self.count
        kept = (hyper.kernel.score > state.score + margin) | self.is_held
        on = hyper._replace(kernel=hyper.kernel._replace(alone=None))
        return trees.where(kept, (params, on), (jnp.r_[0 * hyper.occam, thresholds], off))

    def conditioned(self, hyper: Hyperparameters) -> Self:
        def factorized(matrix: Array, root: Array) -> linalg.Inverse:
            matrix, diagonal = root[:, None] * matrix * root[None], root**2 * jnp.diagonal(matrix)
            return linalg.invert(matrix, jnp.ones_like(root), linalg.jitter(diagonal))

        terms, own = self.terms.at(hyper.kernel.logs), hyper.kernel.stand_in
        if not isinstance(own, Sites):
            noise = self.noise._replace(beta=hyper.beta)
            own = sites.at(
                self.config.likelihood,
                own or Belief(self.rows.y, 0 * self.rows.y),
                self.rows,
                noise,
            )
        matrices = terms.matrix(self.inputs, self.inputs, self.pairs)
        pooling = Pooling.of(own.root, self.repeats)
        root, shares, log_det = by_output(factorized, matrices, pooling.by_unit.T)
        factor = Factor(own, Whitening(pooling, Blocks(root)), log_det.sum(), shares.sum(1))
        return self.replace(terms=terms, factor=factor)

    def revision(self, params: Array, hyper: Hyperparameters) -> Revision:
        state, likelihood, held = hyper.kernel, self.config.likelihood, self.is_held
        found = self._linearized(params, hyper)
        belief, leverages = self._belief(found)
        step, change = self._step(state, hyper.beta, found, leverages)
        # A model's own kernel waits for the sites, which start afresh.
        is_early = state.rounds < (0 if state.stand_in is None else 6 if self.is_warm else 2)
        step = trees.where(held | is_early, Newton.first(self.start)._replace(mu=step.mu), step)
        logs, noise_logs = jnp.split(jnp.where(held | is_early, 0, change), [len(state.logs)])
        noise, beta = self.noise_at(params)._replace(beta=hyper.beta), hyper.beta
        if isinstance(likelihood, Continuous):
            beta *= jnp.exp(-noise_logs).reshape(beta.shape) if self.rows.noise is None else 1
        elif likelihood.learns_beta:
            errors = self.fitted(belief.mean, self.rows, noise).aux
            gamma = leverages.sum(axis=1) if beta.ndim else leverages.sum()
            next_beta = likelihood._next_beta(beta, errors, gamma, self.observations)
            beta = jnp.where(~held & (next_beta > 0) & jnp.isfinite(next_beta), next_beta, beta)
        without = sites.cavity(belief, self.factor.sites, self.rows.weights)
        score = calibrating.score(
            likelihood, self._left_out(belief), self.rows, noise, found.log_evidence
        )
        params = params if self.is_sample else self.polished(params, hyper)
        if len(noise.thresholds):
            assert isinstance(likelihood, Classes)
            sums = sites.threshold_sums(likelihood, without, self.rows, noise, tilted=True)
            params = params.at[self.unravel.size :].set(
                sites.next_thresholds(noise.thresholds, *sums)
            )
        settled = self._is_settled(state, step, found.log_evidence) & ~is_early
        stand_in = self._next_stand_in(state.stand_in, belief, noise)
        new = State(
            state.logs + logs,
            stand_in,
            step,
            found.log_evidence,
            score,
            state.rounds + 1,
            state.due,
        )
        if state.alone is not None:
            now = new, beta, self.noise_at(params).thresholds
            new = new._replace(alone=trees.where(state.due == 0, now, state.alone))
        return Revision(params, hyper._replace(beta=beta, kernel=new), settled)

    def posterior(self, params: Array, hyper: Hyperparameters, inverse: lm.Inverse) -> Posterior:
        (pooling, root), data = self.factor.whitening, self.rows
        linear, noise = self._linear(params, data), self.noise_at(params)
        found = self._given(linear, inverse.covariance, jnp.zeros_like(inverse.effective))
        belief, leverages = self._belief(found)
        process = Process(
            **self._of_process(params, hyper, found),
            root=root.matrices * pooling.by_unit.T[:, None],
            noise=reciprocal(pooling.by_unit).T,
            calibration=jnp.ones_like(hyper.beta),
            errors=None if self.terms.automatic else self._errors(found, leverages, hyper.beta),
        )
        beta = hyper.beta
        if self.is_calibrated:
            effective = hyper.kernel.newton.effective
            if self.terms.beside_effects:  # Steps in the variances' shares do not count them.
                information = self._information(self._derivatives(found, leverages)[1], found)
                effective = newton.effective(information, sum(self._priors, 0 * information))
            effective /= cells.counts(data).sum()
            process, beta = self.calibrated(process, self._left_out(belief), data, noise, effective)
        # In float32 the factor's jitter can exceed the noise, and the belief leaves it out.
        mean = self.outputs(params, data.x) if params.dtype == jnp.float32 else belief.mean
        return Posterior(process, self.fitted(mean, data, noise), leverages.sum(), beta)

    def kernel_mean(self, params: Array, *, alone: bool = False) -> tuple[Array, Array]:
        f = self.network(params, self.rows.x)
        f = jnp.zeros_like(f) + self.offset[None] if alone else f
        x = self.rows.x if self.repeats is None else self.rows.x[self.repeats.firsts]
        return x, self.factor.whitening.weights(self._residuals(f)[:, :, None])[:, :, 0]

    def _left_out(self, belief: Belief) -> Belief:
        """Returns each row's belief without one observation of it."""
        return sites.cavity(
            belief, self.factor.sites, self.counting.observations(self.rows.weights)
        )

    def _of_process(self, params: Array, hyper: Hyperparameters, found: Linearized) -> dict:
        (x, weights), coupling = self.kernel_mean(params), self.factor.whitening.weights(found[1])
        own = {"terms": self.terms, "x": x, "weights": weights, "coupling": coupling}
        return own | {"share": self.counting.share, "offset": self.offset, "beta": hyper.beta}

    def _loss(self, params: Array, part: Rows) -> lm.Loss:
        f = self.network(params, part.x)
        return self._loss_of(self._residuals(f), params)

    def _linear(self, params: Array, part: Rows) -> Linear:
        (f, jacobian), whitening = self.network_linearized(params, part.x), self.factor.whitening
        slopes = whitening.apply(mixed(whitening.pooling.by_row, jacobian.dense().swapaxes(0, 1)))
        residuals, whitened = self._residuals(f), Jacobian((Block(slopes=slopes.swapaxes(0, 1)),))
        return self.bordered(whitened, residuals.T, self._loss_of(residuals, params))

    @property
    def _chunk(self) -> int:
        return len(self.rows.weights)

    @property
    def _constant(self) -> Array:
        return self.factor.sites.constant.sum()

    def _standardized(self, f: Array) -> Array:
        """The residuals after the noise's root, (q, n, 1)."""
        return self.factor.sites.whitened(f).T[:, :, None]

    def _residuals(self, f: Array) -> Array:
        return self.factor.whitening.apply(self._standardized(f))[:, :, 0]

    def _back(self, residuals: Array) -> Array:
        """The sites' own residuals at the posterior's mean, in their deviations, (q, n)."""
        return self.factor.whitening.back(residuals[:, :, None])[:, :, 0]

    def _mean(self, residuals: Array) -> Array:
        own = self.factor.sites
        return over(own.whitened(jnp.zeros_like(own.shift)) - self._back(residuals).T, own.root)

    def _loss_of(self, residuals: Array, params: Array) -> lm.Loss:
        errors = self.fitted(self._mean(residuals), self.rows, self.noise_at(params)).aux
        return lm.Loss(jnp.sum(residuals**2) / 2 + self._constant, errors)

    def _linearized(self, params: Array, hyper: Hyperparameters) -> Linearized:
        m, is_early = self.unravel.size, (hyper.kernel.due == 0) | self.is_sample

        def beside_the_network(params: Array, alpha: Array) -> Linearized:
            problem = self.at(hyper._replace(alpha=alpha, occam=0 * hyper.occam))
            linearization, inverse, estimates = evidence.laplace(problem, params, alpha)
            step = -inverse.covariance.matvec(linearization.gradient[:m])
            found = self._given(problem._linear(params, self.rows), inverse.covariance, step)
            gain = -step @ linearization.gradient[:m] / 2
            return found._replace(log_evidence=estimates.log_evidence + gain)

        def alone(m: int) -> Linearized:
            f = jnp.zeros_like(self.rows.weights)[:, None] + self.offset[None]
            residuals = self._residuals(f)
            none = jnp.zeros_like(residuals, shape=(*residuals.shape, m))
            loss = self.at(hyper).whole(self._loss_of(residuals, params)) + self.factor.log_det / 2
            normalizer = self.config.likelihood.log_normalizer(hyper.beta, self.counts)
            return Linearized(residuals, none, none, self._explained(None, None), normalizer - loss)

        if not self.waits:
            return beside_the_network(params, hyper.alpha)
        if isinstance(self.config.network, Fixed):  # Its effects never wait.
            off = params.at[:m].set(0), self.switched_off(hyper.alpha)
            return beside_the_network(*trees.where(is_early, off, (params, hyper.alpha)))
        if self.is_sample:
            return alone(0)
        return lax.cond(is_early, lambda: alone(m), lambda: beside_the_network(params, hyper.alpha))

    def _given(self, linear: Linear, covariance: lm.Covariance, step: Array) -> Linearized:
        jacobian = linear.jacobian.dense().swapaxes(0, 1)
        solved = jax.vmap(jax.vmap(covariance.matvec))(jacobian)
        residuals, taken = (
            linear.sides[:, :, 0].T - jacobian @ step,
            self._explained(jacobian, solved),
        )
        return Linearized(residuals, jacobian, solved, taken, linear.loss.value)

    def _explained(self, jacobian: Array | None, solved: Array | None) -> Array | None:
        whitening = self.factor.whitening
        if jacobian is None or solved is None:
            return jnp.zeros_like(whitening.root.matrices)
        left, right = whitening.by_unit(jacobian), whitening.by_unit(solved)
        return by_output(lambda a, b: a @ b.T, left, right)

    def _belief(self, found: Linearized) -> tuple[Belief, Array]:
        """The rows' posterior, and their leverages, (q, n)."""
        own, (pooling, root) = self.factor.sites, (whitening := self.factor.whitening)
        leverages = 1 - jnp.sum(root.matrices**2, axis=1)
        if pooling.shares is None:
            leverages += jnp.diagonal(found.explained, 0, 1, 2)
        else:
            taken = jnp.sum(whitening.back(found.jacobian) * whitening.back(found.solved), axis=2)
            leverages = pooling.shares.T**2 * pooling.repeated(leverages) + taken
        leverages = jnp.where(own.precision.T > 0, leverages, 0)
        least = jnp.finfo(leverages.dtype).eps
        variance = jnp.maximum(over(leverages.T, own.precision), least**2)
        return Belief(self._mean(found.residuals), variance), leverages

    def _step(
        self, state: State, beta: Array, found: Linearized, leverages: Array
    ) -> tuple[Newton, Array]:
        """With the change that it makes to the logs."""
        (gradient, moved), logs = self._derivatives(found, leverages), state.logs
        information = self._information(moved, found)
        if isinstance(self.config.likelihood, Continuous):
            logs = jnp.concatenate([logs, -jnp.log(2 * beta).ravel()])
        about_zero, about_start = self._priors
        gradient += about_zero @ logs + about_start @ (logs - self.start)
        room = self._room(logs)
        least_mu = 1e-6 if state.stand_in is None else 0.2  # Sites lag behind long steps.
        prior, is_plain = about_zero + about_start, self._is_plain
        if self.terms.automatic or not is_plain.any():
            step = newton.step(state.newton, gradient, information, prior, room, least_mu)
            return step, step.step
        shares, penalties = self._shares(beta)
        scales, gradient = self.terms.scales, gradient + penalties
        is_plain = np.pad(is_plain.repeat(scales.shape[1]), (0, len(logs) - scales.size))
        if state.stand_in is not None:  # This lets a variance fall only as the sites can follow.
            information += jnp.diag(jnp.where(is_plain, jnp.maximum(gradient, 0), 0))
        return newton.step_in_shares(
            state.newton, gradient, information + prior, room, least_mu, shares, is_plain
        )

    def _shares(self, beta: Array) -> tuple[Array, Array]:
        """Each variance's share of all, and minus its log prior, among zeros for the other logs."""
        scales, likelihood = self.terms.scales, self.config.likelihood
        noise = likelihood._liability_noise if isinstance(likelihood, Classes) else 0
        total = scales.sum(axis=0) + (
            1 / (2 * beta.ravel()) if isinstance(likelihood, Continuous) else noise
        )
        shares, rest = scales / total[None], (0, len(self.start) - scales.size)
        penalties = priors.rates(self.terms)[:, None] * shares
        return jnp.pad(shares.ravel(), rest), jnp.pad(penalties.ravel(), rest)

    def _room(self, logs: Array) -> Array:
        low, high = self.bounds - logs[None]
        return jnp.stack([jnp.minimum(low, 0), jnp.maximum(high, 0)])

    @property
    def _is_plain(self) -> np.ndarray:
        """Which terms have nothing to learn but a variance."""
        return np.array([not kernel._size() for kernel in self.terms.kernels])

    def _derivatives(self, found: Linearized, leverages: Array) -> tuple[Array, Array]:
        """Minus the log evidence has the slope (tr(C^-1 dC) - a' dC a) / 2, for a = C^-1 z.

        This gives that, and each dC a after the noise's root.
        """
        whitening, scaled = self.factor.whitening, self._back(found.residuals)
        pooling, root = whitening.pooling, whitening.pooling.by_unit.T
        inverse = by_output(lambda w: linalg.folded_gram(w, triangular=True), *whitening.root)
        inverse = root[:, :, None] * (inverse - found.explained) * root[:, None]
        if self.terms.scales.shape[1] == 1:
            inverse = inverse.sum(axis=0, keepdims=True)
        weights = whitening.weights(found.residuals[:, :, None])[:, :, 0]
        moved, traces = self.terms.slopes(self.inputs, self.pairs, weights, inverse)
        moved = mixed(pooling.by_row, pooling.repeated(moved))
        if isinstance(self.config.likelihood, Continuous):
            by_noise = scaled[:, :, None] * jnp.eye(len(root), dtype=root.dtype)[:, None]
            moved = jnp.concatenate([moved, by_noise], axis=2)
            traces = jnp.concatenate([traces, self.counts - leverages.sum(axis=1)])
        gradient = (traces - jnp.einsum("qn,qnp->p", scaled, moved)) / 2
        return gradient, moved

    def _information(self, moved: Array, found: Linearized) -> Array:
        """The average information, from each parameter's dC a after the noise's root."""
        moved = self.factor.whitening.apply(moved).reshape(-1, moved.shape[2])
        jacobian, solved = (a.reshape(len(moved), -1).T @ moved for a in found[1:3])
        return linalg.unfolded(moved.T @ moved - jacobian.T @ solved) / 2

    def _errors(self, found: Linearized, leverages: Array, beta: Array) -> Array:
        """A `Process`'s, from those of the variances' logarithms.

        Classes do not show their liability's scale. So its noise counts as estimated too, and
        the variances as ratios to it.
        """
        moved, variances = self._derivatives(found, leverages)[1], self.terms.scales
        prior = self._priors[0] + jnp.diag(self._shares(beta)[1] ** 2)
        if isinstance(likelihood := self.config.likelihood, Classes):
            precision = over(self.factor.sites.precision, self.rows.weights[:, None]).T
            by_noise = likelihood._liability_noise * precision * self._back(found.residuals)
            moved, prior = jnp.dstack([moved, by_noise]), jnp.pad(prior, (0, 1))
        if self.rows.noise is not None:  # Known variances have no error.
            prior += jnp.diag(
                jnp.pad(jnp.full(beta.size, 1e20, beta.dtype), (len(prior) - beta.size, 0))
            )
        root = newton.errors(self._information(moved, found) + prior)
        own = root[:, : variances.size] - (root[:, -1:] if isinstance(likelihood, Classes) else 0)
        if isinstance(likelihood, Continuous):
            variances = jnp.vstack([variances, 1 / (2 * beta.reshape(1, -1))])
            own = jnp.hstack([own, root[:, -beta.size :]])
        changes = variances[None] * own.reshape(len(own), *variances.shape)
        return jnp.moveaxis(covariances.joined(changes, None), 0, 3)

    @property
    def _priors(self) -> tuple[Array, Array]:
        noises = len(self.start) - len(self.terms.logs())
        is_classes = isinstance(self.config.likelihood, Classes)
        found = priors.precisions(self.terms, noises, classes=is_classes)
        return jnp.asarray(found[0], self.start.dtype), jnp.asarray(found[1], self.start.dtype)

    def _is_settled(self, state: State, step: Newton, log_evidence: Array) -> Array:
        least = self._least_gain
        settled = step.predicted < least
        if state.stand_in is not None:
            settled &= abs(log_evidence - state.log_evidence) < least
        rounds = _MOST_ALONE * (1 if self.has_network else 2)
        return settled | ((state.due == 0) & (state.rounds + 1 >= rounds))

    @property
    def _least_gain(self) -> Array:
        """Variances alone are wanted to several digits, and their steps converge fast."""
        return self.tolerance * (
            0.1 if self.has_network else 1e-3 if self._is_plain.all() else 0.02
        )

    def _next_stand_in(self, old: PyTree, belief: Belief, noise: PyTree) -> PyTree:
        likelihood = self.config.likelihood
        if isinstance(likelihood, Classes):
            return sites.propagated(likelihood, belief, old, self.rows, noise)
        if isinstance(likelihood, Continuous):
            return old and belief
        return belief._replace(
            mean=sites.trusted(likelihood, old.mean, belief.mean, self.rows, noise)
        )
