"""A network's checkpoints: what identifies its fit, and the keys of its state."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import lm
from jbrnn.brnn.arguments import Arguments
from jbrnn.brnn.epoch import Best, Iterate
from jbrnn.brnn.evidence import Plateau
from jbrnn.brnn.marginal.base import Marginal
from jbrnn.brnn.problem import Hyperparameters, Problem
from jbrnn.core import trees
from jbrnn.core.linalg import full_precision
from jbrnn.distributed.checkpoints import describe, digest, numbers
from jbrnn.distributed.runner import DistributedRunner
from jbrnn.priors.base import BY_NAME
from jbrnn.storage import code


def identity(arguments: Arguments) -> dict[str, Any]:
    """What decides a fit, besides its rows. A file without an entry is taken to have None."""
    key, table, config, method, evidence, validation, start, alpha, beta, kernel, _ = arguments
    (solver, damping, stopping, _), row = method, jax.ShapeDtypeStruct((table.inputs,), table.dtype)
    partition = config.partition(jax.eval_shape(config.network.init, key, row), table.inputs)
    named = [name for name, prior in BY_NAME.items() if prior == config.prior]
    default_damping = describe(jax.tree.map(table.dtype.type, lm.Nielsen()))
    exact = type(solver) in (lm.Solver, lm.Primal, lm.Dual)
    probe = code.probe_likelihood(config.likelihood, table.outputs)
    return {
        "method": "network",
        "key": digest(key),
        "dtype": table.dtype.name,
        "network": str(config.network),
        "likelihood": str(config.likelihood),
        "prior": list(getattr(config.prior, "names", None) or named or partition.shapes),
        "members": config.members,
        "options": numbers(evidence) | (numbers(stopping) if type(stopping) is Plateau else {}),
        "validation": digest(validation),
        "start": digest(start),
        "details": {
            "network": describe(config.network),
            "likelihood": describe(config.likelihood),
            "prior": describe(partition),
            "start": describe(start and start.partition),
        },
        "alpha": describe(alpha),
        "beta": describe(beta),
        "kernel": kernel
        and [describe(jax.tree.map(digest, kernel)), config.sample, config.inducing],
        "standardize": None if config.standardize is True else config.standardize,
        "damping": None if describe(damping) == default_damping else describe(damping),
        "stopping": None if type(stopping) is Plateau else describe(stopping),
        "solver": None if exact else describe(solver.replace(mixed_precision=False)),
        "likelihood's code": None if probe is None else probe.tolist(),
    }


class NetworkRunner(DistributedRunner):
    def keyed(self, state: Iterate) -> tuple[Iterate, Iterate]:
        now, m = jax.device_get(state), state.hyper.occam.shape[-1]
        rows = now.log.rows[..., : now.steps.max(), :]
        return _keys(now), _with(now, lambda params: tuple(np.split(params, [m], -1)), rows)

    def resume(self, problem: Problem, first: Iterate) -> Iterate:
        if (saved := self.checkpoint.read(_keys(first))) is None:
            return first
        done, limit = saved.log.rows.shape[-2], first.log.rows.shape[-2]
        if done > limit:
            raise ValueError(
                f"{self.checkpoint.path} is at epoch {done}, past the {limit} allowed."
            )
        padding = [*[(0, 0)] * first.steps.ndim, (0, limit - done), (0, 0)]
        now = _with(saved, lambda parts: np.concatenate(parts, -1), np.pad(saved.log.rows, padding))
        if jax.tree.map(np.shape, now) != jax.tree.map(np.shape, first):
            raise ValueError(f"{self.checkpoint.path} is the checkpoint of a fit of other shapes.")
        now = jax.device_put(now)
        if not jax.device_get(self.fetch(self.call(_has_logged_error, problem, first, now))):
            raise ValueError(
                f"{self.checkpoint.path} is the checkpoint of a fit that differs in its groups or "
                "code: its weights no longer give the error that they gave. Delete it, or choose "
                "another path."
            )
        return now


def _keys(now: Iterate) -> Iterate:
    """The file format's key for each array. The states of a user's parts are numbered."""

    def point(at: str) -> tuple[Any, Any]:
        hyper: Any = f"{at}/alpha", f"{at}/noise/beta", f"{at}/pull"
        hyper += (numbered(f"{at}/kernel", now.hyper.kernel),)
        return (f"{at}/theta", f"{at}/noise/cuts"), Hyperparameters(*hyper)

    def numbered(at: str, state: Any, *first: str) -> Any:
        names = itertools.chain(first, itertools.count(len(first)))
        return jax.tree.map(lambda _: f"{at}/{next(names)}", state)

    def keys(*names: str) -> list[Any]:
        return [f"now/{name}" for name in names]

    (params, hyper), own = point("now/point"), now.optimizer
    states = (
        numbered("now/damping", own.damping),
        numbered("now/watch", own.stopping, "level", "idle"),
    )
    optimizer = lm.State._make((params, *keys("mu", "epochs", "status"), *states))
    best = now.best and Best(*point("now/kept/point"), *keys("kept/loss", "kept/epochs"))
    gamma, tied = keys("gamma", "tied")
    log = jax.tree.map(lambda _: "log", now.log)
    return Iterate(optimizer, hyper, gamma, None if now.tied is None else tied, best, log)


def _with(now: Iterate, change: Any, rows: Any) -> Iterate:
    """With other rows in the log, and with `change` made to each set of parameters."""
    optimizer = now.optimizer._replace(params=change(now.optimizer.params))
    best = now.best and now.best._replace(params=change(now.best.params))
    return now._replace(optimizer=optimizer, best=best, log=dataclasses.replace(now.log, rows=rows))


@full_precision
def _has_logged_error(problem: Problem, first: Iterate, now: Iterate) -> Array:
    """Whether the first member's weights have the RMSE that its log ends with.

    This knows a user's network by what it does, and so the groups in a file without `details`.
    """
    if isinstance(problem, Marginal):  # Its error also depends on a kernel that has since moved.
        return jnp.ones((), bool)
    first, now = trees.take((first, now), 0) if now.steps.ndim else (first, now)
    history = now.log.read(now.steps)
    beta = jnp.where(now.steps > 1, history.beta[now.steps - 2], first.hyper.beta)
    rmse = problem.rmse(problem.at(now.hyper._replace(beta=beta)).loss(now.optimizer.params))
    close = jnp.isclose(rmse, history.rmse[-1], 1e-3, 1e-4 * problem.y_scaling.scale, True)
    return close.all() | (now.steps == 0)
