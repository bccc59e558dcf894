"""A plain network that has missed a signal which ridge regression finds becomes that regression.

MacKay's updates can close in on the weights before they have found a signal that is weak, or that
lies along a direction in which x hardly varies. More epochs from ridge's solution lose it again.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn import lm
from jbrnn.brnn import ridge
from jbrnn.brnn.arguments import Arguments
from jbrnn.brnn.epoch import Iterate
from jbrnn.brnn.evidence import MacKay, Plateau
from jbrnn.brnn.problem import Hyperparameters, Problem
from jbrnn.core import axes, linalg, trees
from jbrnn.core.status import Status
from jbrnn.likelihoods import Gaussian
from jbrnn.networks.dense import Dense, Layers
from jbrnn.priors import Prior

_FEWEST = 20  # On fewer rows, ridge's evidence may favour passing through them all.
_EXACT = 1e-3  # A fit with a smaller RMSE, as a share of y's deviation, has missed nothing.


def applies(arguments: Arguments) -> bool:
    """Only where the user has left the start, the prior and the stopping rule to us."""
    config, chosen = arguments.config, (arguments.start, arguments.alpha, arguments.beta)
    is_iterative = isinstance(arguments.method.solver, lm.Iterative)  # Ridge's matrix may not fit.
    return (
        isinstance(config.network, Dense)
        and not config.has_gaps
        and arguments.table.noise is None
        and not (is_iterative and arguments.table.inputs > ridge.FEW_INPUTS)
        and (config.likelihood, config.prior) == (Gaussian(), Prior())
        and (type(arguments.evidence), type(arguments.method.stopping)) == (MacKay, Plateau)
        and all(given is None for given in (*chosen, arguments.validation, arguments.kernel))
    )


def result(problem: Problem, last: Iterate) -> tuple[Array, Hyperparameters]:
    """The fit's weights and hyperparameters, or ridge's."""
    if not problem.falls_back:
        return last.result
    problem, n = lax.stop_gradient((problem, problem.count))
    record, spread = trees.take(last.log.read(last.steps), -1), problem.spread.scale
    reached = record.log_evidence + n * problem.log_unit
    margin, suspect = 10 + n / 20, last.gamma < 2 * problem.noise.beta.size
    if problem.rows.x.shape[1] <= ridge.FEW_INPUTS:  # This spares most fits the eigenvalues.
        suspect |= ridge.rough_bound(problem.rows) > reached + margin

    def compared() -> tuple[Array, Hyperparameters]:
        linear = ridge.fit(problem.rows)
        gain, gamma = linear.log_evidence.sum() - reached, linear.gamma.sum()
        is_weak = (last.gamma < gamma / 4) & ((gamma > 5) | (linear.signal.sum() > 2)) & (gain > -1)
        found = trees.where(is_weak | (gain > margin), _as_network(problem, linear), last.result)
        return axes.varying_like(found, last.result, problem.rows.axis)

    has_room = (spread > 0) & (record.rmse > _EXACT * spread * problem.y_scaling.scale)
    suspect &= has_room.all() & (n >= _FEWEST)
    wanted = suspect & (last.status == Status.CONVERGED) & (problem.evidence.hold == 0)
    return lax.cond(wanted, compared, lambda: last.result)


def _as_network(problem: Problem, linear: ridge.Ridge) -> tuple[Array, Hyperparameters]:
    """Weights at which the network has ridge's function and ridge's prior.

    Its output weights are so large that the hidden neurons are linear to within the noise.
    """
    network, varying = problem.config.network, jnp.sign(problem.x_scaling.scale)
    ratio = jnp.max(linear.prior / linear.noise) * varying.sum() * problem.count
    gain, generator = jnp.maximum(30, 4 * ratio**0.25), np.random.default_rng(0)
    shapes = jax.eval_shape(network.init, jax.random.key(0), varying)
    drawn = jax.tree.map(lambda a: generator.uniform(-0.5, 0.5, a.shape).astype(a.dtype), shapes)
    later = (*drawn.weights[1:-1], *(gain * weights for weights in drawn.weights[1:][-1:]))
    drawn = Layers((0 * drawn.weights[0], *later), tuple(b / gain**2 for b in drawn.biases))
    at_zero, jacobian = network.linearize(drawn, 0 * varying[None])
    slopes = jacobian.blocks[0].slopes[0]  # Of the outputs in the first layer's sums, (q, s).
    squares = slopes @ slopes.T
    first = linear.weights @ linalg.solve(squares, 1e-6 * jnp.diagonal(squares), slopes)
    biases = (*drawn.biases[:-1], drawn.biases[-1] + linear.constant - at_zero[0])
    params = ravel_pytree(Layers((first, *later), biases))[0]
    layer = {"layer1": jnp.min(jnp.diagonal(squares) / (2 * linear.prior))}
    alpha = problem.partition.replaced(problem.evidence.first(problem, params)[0], layer)
    if not later:  # The bias is alone in its group, and is 0.
        alpha = problem.partition.replaced(alpha, {"other": 1 / linear.noise.min() * problem.count})
    shares = problem.partition.precision(alpha) * params**2
    occam = problem.evidence.occam_precision(problem, params, shares, 0 * params)
    return params, Hyperparameters(
        alpha, (1 / (2 * linear.noise)).reshape(problem.noise.beta.shape), occam
    )
