"""A plain network that ends below ridge regression starts once more, from ridge's alpha and beta.

MacKay's updates can close in on the weights before they have found a signal that is weak, or that
lies along a direction in which x hardly varies. Student's t can take a whole group for outliers.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn.brnn import ridge
from jbrnn.brnn.arguments import Arguments
from jbrnn.brnn.epoch import Iterate, Restart
from jbrnn.brnn.evidence import MacKay, Plateau
from jbrnn.brnn.problem import Hyperparameters, Problem
from jbrnn.core import axes, trees
from jbrnn.core.status import Status
from jbrnn.likelihoods import Gaussian
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.networks.dense import Dense
from jbrnn.priors import Prior

_ALWAYS = 256  # With more inputs, ridge is dear enough that only a flat fit is compared with it.
_GAIN = 10.0  # On the output weights, so that the hidden neurons stay nearly linear.


def applies(arguments: Arguments) -> bool:
    """Only where the user has left the start, the prior and the stopping rule to us."""
    config, chosen = arguments.config, (arguments.start, arguments.alpha, arguments.beta)
    return (
        isinstance(config.network, Dense)
        and isinstance(config.likelihood, Continuous)
        and config.prior == Prior()
        and (type(arguments.evidence), type(arguments.method.stopping)) == (MacKay, Plateau)
        and all(given is None for given in (*chosen, arguments.validation, arguments.kernel))
    )


def unused(params: Array, hyper: Hyperparameters) -> Restart:
    zero = jnp.zeros_like(params[0])
    return Restart(zero > 0, hyper.alpha + jnp.inf, params, hyper, zero - jnp.inf)


def if_needed(problem: Problem, now: Iterate) -> Iterate:
    """For a fit that has stopped, its second start, or the better of its two ends."""
    if (own := now.restart) is None:
        return now
    stopped = (now.status == Status.CONVERGED) | (now.status == Status.STALLED)
    log_evidence = now.log.read(now.steps).log_evidence[-1] + problem.count * problem.log_unit
    first = now._replace(optimizer=now.optimizer._replace(params=own.params), hyper=own.hyper)
    now = trees.where(stopped & (log_evidence < own.log_evidence), first, now)
    wanted = stopped & ~own.used & (problem.evidence.hold == 0)
    wanted &= (now.gamma < 2 * problem.noise.beta.size) | (problem.rows.x.shape[1] <= _ALWAYS)

    def compared() -> Iterate:
        return axes.varying_like(_compared(problem, now, log_evidence), now, problem.rows.axis)

    return lax.cond(wanted, compared, lambda: now)


def _compared(problem: Problem, now: Iterate, log_evidence: Array) -> Iterate:
    linear, n = ridge.fit(problem.rows), problem.count
    gain, gamma = linear.log_evidence.sum() - log_evidence, linear.gamma.sum()
    # Where the evidence is that weak, a network's few more parameters are not held against it.
    is_weak = (now.gamma < gamma / 4) & (gain > 0) & ((gamma > 5) | (linear.signal.sum() > 2))
    again = is_weak | (gain > 10 + 0.05 * n)
    if problem.config.likelihood != Gaussian():
        squares = problem.at(now.hyper).loss(now.optimizer.params).aux.squared
        again |= jnp.any(linear.noise * n < 0.8 * squares)
    params, hyper = _like(problem, linear)
    state = now.optimizer._replace(
        params=params,
        mu=hyper.alpha.min(),
        status=jnp.full_like(now.status, Status.RUNNING.value),
        stopping=problem.method.stopping.init(params),
    )
    score = jnp.where(is_weak, -jnp.inf, log_evidence)
    record = Restart(again, hyper.alpha, now.optimizer.params, now.hyper, score)
    return trees.where(again, now._replace(optimizer=state, hyper=hyper, restart=record), now)


def _like(problem: Problem, linear: ridge.Ridge) -> tuple[Array, Hyperparameters]:
    """Weights at which the network's prior is ridge's, and whose first step leads to its solution."""
    network, varying = problem.config.network, (problem.x_scaling.scale > 0).astype(linear.noise.dtype)
    drawn = network.init(jax.random.key(0), varying)
    weights = [0 * drawn.weights[0], *drawn.weights[1:-1], *(_GAIN * w for w in drawn.weights[1:][-1:])]
    drawn = drawn._replace(weights=tuple(weights), biases=tuple(0.1 * b for b in drawn.biases))
    slopes = network.linearize(drawn, 0 * varying[None])[1].blocks[0].slopes[0]
    params, partition = ravel_pytree(drawn)[0], problem.partition
    first = jnp.min(jnp.sum(slopes**2, axis=1) / (2 * linear.prior))
    alpha = partition.replaced(problem.evidence.first(problem, params)[0], {"layer1": first})
    beta = (1 / (2 * linear.noise)).reshape(problem.noise.beta.shape)
    return params, Hyperparameters(alpha, beta, jnp.zeros_like(params))
