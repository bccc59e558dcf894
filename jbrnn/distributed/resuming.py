"""A network's checkpoints: what identifies its fit, and how it goes on from one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import lm
from jbrnn.brnn.request import Arguments
from jbrnn.brnn.start import Fit
from jbrnn.core import trees
from jbrnn.distributed import state_keys
from jbrnn.distributed.checkpoints import describe, digest, numbers
from jbrnn.distributed.runner import DistributedRunner
from jbrnn.inference.no_latent import WholeFit
from jbrnn.inference.plateau import Plateau
from jbrnn.inference.state import State
from jbrnn.latent.inducing import Inducing
from jbrnn.latent.local import Local
from jbrnn.priors.base import BY_NAME
from jbrnn.runtime.precision import full_precision
from jbrnn.storage import code, processes


def identity(arguments: Arguments) -> dict[str, Any]:
    """Returns what decides a fit, besides its rows. An entry that a file lacks counts as None."""
    table = arguments.table
    spec = arguments.spec
    start = arguments.start
    solver, damping, stopping, _ = arguments.method
    row = jax.ShapeDtypeStruct((table.inputs,), table.dtype)
    params = jax.eval_shape(spec.mean_function.init, arguments.key, row)
    partition = spec.partition(params, table.inputs)
    named = [name for name, prior in BY_NAME.items() if prior == spec.prior]
    default_damping = describe(jax.tree.map(table.dtype.type, lm.Nielsen()))
    exact = type(solver) in (lm.Solver, lm.Primal, lm.Dual)
    probe = code.probe_likelihood(spec.likelihood, table.outputs)
    return {
        "method": "network",
        "key": digest(arguments.key),
        "dtype": table.dtype.name,
        "network": str(spec.mean_function),
        "likelihood": str(spec.likelihood),
        "prior": list(getattr(spec.prior, "names", None) or named or partition.shapes),
        "members": spec.members,
        "options": numbers(arguments.rules)
        | (numbers(stopping) if type(stopping) is Plateau else {}),
        "validation": digest(arguments.validation),
        "start": digest(start),
        "details": {
            "network": describe(spec.mean_function),
            "likelihood": describe(spec.likelihood),
            "prior": describe(partition),
            "start": describe(start and start.partition),
        },
        "alpha": describe(arguments.alpha),
        "beta": describe(arguments.beta),
        "kernel": _latent_identity(arguments),
        "standardize": None if spec.standardize is True else spec.standardize,
        "damping": None if describe(damping) == default_damping else describe(damping),
        "stopping": None if type(stopping) is Plateau else describe(stopping),
        "solver": None if exact else describe(solver.replace(mixed_precision=False)),
        "likelihood's code": None if probe is None else probe.tolist(),
    }


class NetworkRunner(DistributedRunner):
    """The runner of `jbrnn.distributed.fit`."""

    def keyed(self, state: State) -> tuple[State, State]:
        state = jax.device_get(state)
        return state_keys.keys(state), state_keys.as_written(state)

    def resume(self, problem: Fit, first: State) -> State:
        saved = self.checkpoint.read(state_keys.keys(first), state_keys.optional(first))
        if saved is None:
            return first
        path = self.checkpoint.path
        done = saved.log.rows.shape[-2]
        limit = first.log.rows.shape[-2]
        if done > limit:
            raise ValueError(f"{path} is at epoch {done}, past the {limit} allowed.")
        state = state_keys.as_read(saved, limit)
        if jax.tree.map(np.shape, state) != jax.tree.map(np.shape, first):
            raise ValueError(f"{path} is the checkpoint of a fit of other shapes.")
        state = jax.device_put(state)
        if not jax.device_get(self.fetch(self.call(_has_logged_error, problem, first, state))):
            raise ValueError(
                f"{path} is the checkpoint of a fit that differs in its groups or code: its "
                "weights no longer give the error that they gave. Delete it, or choose another "
                "path."
            )
        return state


def _latent_identity(arguments: Arguments) -> list[Any] | None:
    """Returns a hash of any terms, the rows that they are learned on and the inducing rows.

    Local blocks add their settings.
    """
    if arguments.terms is None:
        return None
    form = arguments.form
    terms = jax.tree.map(digest, dataclasses.replace(arguments.terms, x_scaling=None))
    return [
        describe(processes.terms_record(terms, arguments.spec.policy)),
        form.sample_size(arguments.table.length),
        form.size if isinstance(form, Inducing) else 0,
        *([repr(form)] if isinstance(form, Local) else []),
    ]


def has_inducing_rows(identity: dict[str, Any]) -> bool:
    """Returns whether a checkpoint's identity is that of a fit with inducing rows."""
    kernel = identity.get("kernel")
    return isinstance(kernel, list) and len(kernel) > 2 and bool(kernel[2])


@full_precision
def _has_logged_error(fit: Fit, first: State, state: State) -> Array:
    """Returns whether the first member's weights have the RMSE that its log ends with.

    This knows a user's network by what it does, and so the groups in a file without `details`.
    """
    if state.hyper.latent is not None:  # Its error also depends on a kernel that has since moved.
        return jnp.ones((), bool)
    if state.steps.ndim:
        first, state = trees.take((first, state), 0)
    training = fit.setup.training
    history = state.log.read(state.steps)
    beta = jnp.where(state.steps > 1, history.beta[state.steps - 2], first.hyper.beta)
    errors = WholeFit(training).problem(training.mean, beta).loss(state.optimizer.params).aux
    tolerance = 1e-4 * training.y_scaling.scale
    is_close = jnp.isclose(training.rmse(errors), history.rmse[-1], 1e-3, tolerance, True)
    return is_close.all() | (state.steps == 0)
