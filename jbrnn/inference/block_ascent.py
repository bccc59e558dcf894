"""The scheme for large tables: the kernels are learned on local blocks, and then held.

Each round takes a few fresh blocks, adds up their gradients, scales that to all rows, and takes one
of Adam's steps (Kingma and Ba, 2015). The steps shrink to nothing over the second half. A round
costs the same for any number of rows, and shards take a share of its blocks each.

The flat hyperparameters are the logs of `LogVariances`, any noise's included, and then the bulk.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import lm
from jbrnn.core import axes, trees
from jbrnn.core.axes import Axis
from jbrnn.core.trees import PyTree, static
from jbrnn.inference import held_kernels, local_blocks
from jbrnn.inference.hyperpriors import FieldPriors
from jbrnn.inference.laplace import Estimates
from jbrnn.inference.local_blocks import Block, Sums
from jbrnn.inference.log_variances import LogVariances
from jbrnn.inference.scheme import Conclusion, Round, Scheme, Update
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.inference.training import Training
from jbrnn.kernels.terms import Terms
from jbrnn.latent.interface import Latent
from jbrnn.likelihoods.noise import Noise
from jbrnn.networks.mean import Mean
from jbrnn.runtime import device

_DECAYS = 0.8, 0.95  # Of Adam's two moving averages, which so few steps must forget quickly.
_LONGEST_STEP = 0.2
_REACH = 1.3  # A step is at most this over the root of the number of steps,
_DEVIATIONS = 3.0  # and at most so many standard errors of the sample's estimate.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Schedule:
    """The size of a block, the number of steps, and the blocks of each step."""

    block: int
    steps: int
    batch: int


class BlockState(NamedTuple):
    """The state of the latent term.

    Attributes:
        values, bulk: Those of `LogVariances`, and the kernels' bulk.
        sites: The likelihood's state of them for all rows, or None if they are exact.
        moments: Adam's averages of the gradient and of its square, (2, flat).
    """

    values: Array
    bulk: Array
    sites: PyTree
    moments: Array
    rounds: Array


class Evaluation(NamedTuple):
    """A round's sums, and all rows' next state of the sites."""

    sums: Sums
    sites: PyTree


class BlockAscent(Scheme):
    """The scheme.

    Attributes:
        form: That of the posterior in the end.
        log_variances, bulk_priors: The hyperparameters' priors and limits.
        first_terms, first_sites: Where the steps start.
        blocks: The rows of each step's blocks, (steps, batch, b).
        step_lengths: The longest step of each flat hyperparameter.
        weights: The rows' for learning, which are 0 in any that are held out.
        means, observations: As in a `Block`, for all rows.
        least_gain: The sites of the final posterior have settled once its evidence moves by less.
    """

    form: Latent
    log_variances: LogVariances
    bulk_priors: FieldPriors
    first_terms: Terms
    first_sites: PyTree
    blocks: Array
    step_lengths: Array
    weights: Array
    means: Array
    observations: Array
    least_gain: Array
    axis: Axis | None = static()

    def first_state(self, training: Training, params: Array, beta: Array) -> BlockState:
        terms = self.first_terms
        return BlockState(
            values=jnp.concatenate([jnp.log(terms.variances).ravel(), terms.flat_parameters()]),
            bulk=terms.flat_parameters(bulk=True),
            sites=self.first_sites,
            moments=jnp.zeros_like(self.step_lengths, shape=(2, len(self.step_lengths))),
            rounds=jnp.zeros((), jnp.int32),
        )

    def factorize(self, training: Training, hyper: Hyperparameters) -> Round:
        return BlockRound(training, self)

    def conclude(self, training: Training, point: Point, evaluation: PyTree) -> Conclusion:
        state = point.hyper.latent
        terms = self.terms_at(training, state.values, state.bulk)
        return held_kernels.conclude(
            training, self.form, terms, point, self.observations, self.least_gain
        )

    def terms_at(self, training: Training, values: Array, bulk: Array) -> Terms:
        return self.log_variances.terms_at(training, values).with_parameters(bulk, bulk=True)


def drawn_blocks(key: Array, schedule: Schedule, terms: Terms, x: Array, weights: Array) -> Array:
    """Returns the blocks of all steps, in the metric of the terms that the steps start from."""
    steps = max(schedule.steps, 1)
    count = steps * schedule.batch
    blocks = local_blocks.drawn(key, terms.coordinates(x), weights > 0, schedule.block, count)
    return blocks.reshape(steps, schedule.batch, -1)


def step_lengths(
    schedule: Schedule, log_variances: LogVariances, information: Array | None = None
) -> Array:
    """Returns the longest step of each flat hyperparameter.

    Args:
        information: A sample's on each of the logs. It keeps a step from leaving a narrow maximum,
            such as a period's.
    """
    longest = min(_LONGEST_STEP, _REACH / math.sqrt(schedule.steps)) if schedule.steps else 0.0
    of_logs = jnp.full_like(log_variances.start, longest)
    if information is not None:
        of_logs = jnp.fmin(of_logs, _DEVIATIONS * lax.rsqrt(information))
    of_bulk = jnp.full_like(log_variances.terms.flat_parameters(bulk=True), longest)
    return jnp.concatenate([of_logs, of_bulk])


@dataclasses.dataclass(frozen=True)
class BlockRound(Round):
    """A round. It factorizes its blocks only when it evaluates them."""

    scheme: BlockAscent

    def problem(self, mean: Mean, beta: Array) -> lm.Problem:
        raise NotImplementedError("Blocks hold the mean function, and so pose no problem for it.")

    def evaluate(
        self, point: Point, *, is_early: Array, is_last: Array
    ) -> tuple[Evaluation, lm.Info]:
        training = self.training
        scheme = self.scheme
        state = point.hyper.latent
        n = len(scheme.weights)
        step = jnp.minimum(state.rounds, len(scheme.blocks) - 1)
        blocks = axes.share(scheme.blocks[step], scheme.axis, fill=n)
        # Under shard_map, a gradient in what all shards share would be added up over them.
        flat = trees.varying_like(self._flat(point.hyper), blocks)

        def model_at(flat: Array) -> tuple[Terms, Noise]:
            values, beta, bulk = self._parts(point.hyper, flat)
            noise = training.noise_at(point)._replace(beta=beta)
            return scheme.terms_at(training, values, bulk), noise

        def of_block(members: Array) -> tuple[Sums, PyTree]:
            data = training.rows._replace(weights=scheme.weights)
            all_rows = Block(data, scheme.means, scheme.observations, state.sites)
            block = trees.take(all_rows, jnp.minimum(members, n - 1))
            weights = jnp.where(members < n, block.data.weights, 0)
            block = block._replace(data=block.data._replace(weights=weights))
            return local_blocks.evaluate(training, model_at, flat, block)

        working = local_blocks.bytes_of_block(blocks.shape[1], training.outputs, training.rows.x)
        sums, sites = device.batch(of_block, blocks, bytes_each=working)
        sums = axes.add(jax.tree.map(lambda by_block: by_block.sum(axis=0), sums), scheme.axis)
        evaluation = Evaluation(sums, self._with_sites_of_blocks(state.sites, sites, blocks))
        return evaluation, self._record(point, sums)

    def update(
        self, evaluation: Evaluation, point: Point, *, is_early: Array, is_last: Array
    ) -> Update:
        training = self.training
        scheme = self.scheme
        old = point.hyper.latent
        sums = evaluation.sums
        of_logs, of_bulk = jnp.split(
            sums.gradient * scheme.weights.sum() / sums.weight, [len(scheme.log_variances.start)]
        )
        model = scheme.log_variances.quadratic_model(
            training, old.values, point.hyper.beta, of_logs
        )
        of_bulk += scheme.bulk_priors.gradient(old.bulk)
        gradient = jnp.concatenate([model.gradient, of_bulk]) / training.count
        # A block that rounding has made singular costs its step, and not the fit.
        gradient = jnp.where(jnp.isfinite(gradient).all(), gradient, 0)

        rounds = old.rounds + 1
        direction, moments = _adam(old.moments, gradient, rounds)
        steps = len(scheme.blocks)
        remaining = (steps - old.rounds).astype(gradient.dtype)
        change = -jnp.clip(2 * remaining / steps, 0, 1) * scheme.step_lengths * direction
        change = jnp.where(training.is_held, 0, change)
        of_logs, of_bulk = jnp.split(change, [len(model.logs)])
        values, beta = scheme.log_variances.moved(
            training, old.values, point.hyper.beta, jnp.clip(of_logs, *model.bounds)
        )
        state = BlockState(values, old.bulk + of_bulk, evaluation.sites, moments, rounds)
        hyper = point.hyper._replace(beta=beta, latent=state)
        return Update(Point(point.params, hyper), (rounds >= steps) | training.is_held)

    def _flat(self, hyper: Hyperparameters) -> Array:
        log_noise = hyper.latent.values[:0]
        if self.training.likelihood.has_additive_noise:
            log_noise = -jnp.log(2 * hyper.beta).ravel()
        return jnp.concatenate([hyper.latent.values, log_noise, hyper.latent.bulk])

    def _parts(self, hyper: Hyperparameters, flat: Array) -> tuple[Array, Array, Array]:
        """Returns the values, beta and the bulk of flat hyperparameters like these."""
        ends = len(hyper.latent.values), len(self.scheme.log_variances.start)
        values, log_noise, bulk = jnp.split(flat, ends)
        if not len(log_noise):
            return values, hyper.beta, bulk
        return values, jnp.exp(-log_noise).reshape(hyper.beta.shape) / 2, bulk

    def _with_sites_of_blocks(self, old: PyTree, by_block: PyTree, blocks: Array) -> PyTree:
        """Returns all rows' state. A row that is in several of the blocks gets their mean."""
        if old is None:
            return None
        weights = self.scheme.weights
        is_sound = weights.at[blocks].get(mode="fill", fill_value=0) > 0
        for leaf in jax.tree.leaves(by_block):
            is_sound &= jnp.isfinite(leaf).reshape(*blocks.shape, -1).all(axis=2)
        places = jnp.where(is_sound, blocks, len(weights))

        def totals(values: Array) -> Array:
            zeros = jnp.zeros_like(values, shape=(len(weights), *values.shape[2:]))
            return zeros.at[places].add(values, mode="drop")

        by_row = jax.tree.map(totals, (by_block, is_sound.astype(weights.dtype)))
        new, counts = axes.add(by_row, self.scheme.axis)

        def averaged(old: Array, total: Array) -> Array:
            count = lax.broadcast_in_dim(counts, total.shape, (0,))
            return jnp.where(count > 0, total / jnp.maximum(count, 1), old)

        return jax.tree.map(averaged, old, new)

    def _record(self, point: Point, sums: Sums) -> lm.Info:
        """Returns what the history keeps of a round: the blocks' figures, scaled to all rows."""
        training = self.training
        log_evidence = sums.log_evidence * training.count / sums.weight
        estimates = Estimates(
            log_evidence=log_evidence
            + training.likelihood.log_normalizer(point.hyper.beta, training.counts),
            gamma=sums.gamma * training.count / sums.weight,
            n=training.count,
            variance=training.y_moments.scale**2,
        )
        loss = jax.tree.map(lambda total: total * training.count / sums.whole_weight, sums.loss)
        zeros = jnp.zeros_like(point.params)
        return lm.Info(
            steps=point.hyper.latent.rounds,
            previous=loss.value,
            gradient=zeros,
            diagonal=zeros,
            params=point.params,
            step=zeros,
            objective=loss.value,
            loss=loss,
            accepted=jnp.ones((), bool),
            trials=jnp.ones((), jnp.int32),
            aux=estimates,
            size=abs(loss.value),
            damped=jnp.zeros((), bool),
        )


def _adam(moments: Array, gradient: Array, rounds: Array) -> tuple[Array, Array]:
    """Returns Adam's direction, whose entries are about 1 at most, and the next moments."""
    decays = jnp.asarray(_DECAYS, gradient.dtype)[:, None]
    moments = decays * moments + (1 - decays) * jnp.stack([gradient, gradient**2])
    mean, mean_square = moments / (1 - decays ** rounds.astype(gradient.dtype))
    return mean / (jnp.sqrt(mean_square) + jnp.finfo(gradient.dtype).eps ** 0.75), moments
