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
from jbrnn.distributed.checkpoints import hash_of_arrays, hash_of_settings, scalar_fields
from jbrnn.distributed.runner import DistributedRunner
from jbrnn.inference.no_latent import WholeFit
from jbrnn.inference.plateau import Plateau
from jbrnn.inference.state import State
from jbrnn.latent.inducing import Inducing
from jbrnn.latent.local import Local
from jbrnn.priors.base import BY_NAME
from jbrnn.runtime.precision import full_precision
from jbrnn.storage import latent_terms, probes


def identity(arguments: Arguments) -> dict[str, Any]:
    """Returns what decides a fit, besides its rows.

    An entry that a file lacks counts as None. So the entries that the first checkpoints did not
    have, from "alpha" on, are None at their defaults.
    """
    table = arguments.table
    spec = arguments.spec
    row = jax.ShapeDtypeStruct((table.inputs,), table.dtype)
    params = jax.eval_shape(spec.mean_function.init, arguments.key, row)
    partition = spec.partition(params, table.inputs)
    prior_names = [name for name, prior in BY_NAME.items() if prior == spec.prior]
    start_partition = None
    if arguments.start is not None:
        start_partition = arguments.start.partition
    entries = {
        "method": "network",
        "key": hash_of_arrays(arguments.key),
        "dtype": table.dtype.name,
        "network": str(spec.mean_function),
        "likelihood": str(spec.likelihood),
        "prior": list(getattr(spec.prior, "names", None) or prior_names or partition.shapes),
        "members": spec.members,
        "options": scalar_fields(arguments.rules),
        "validation": hash_of_arrays(arguments.validation),
        "start": hash_of_arrays(arguments.start),
        "details": {
            "network": hash_of_settings(spec.mean_function),
            "likelihood": hash_of_settings(spec.likelihood),
            "prior": hash_of_settings(partition),
            "start": hash_of_settings(start_partition),
        },
        "alpha": hash_of_settings(arguments.alpha),
        "beta": hash_of_settings(arguments.beta),
        "kernel": _latent_identity(arguments),
        "standardize": None,
        "damping": None,
        "stopping": None,
        "solver": None,
        "likelihood's code": None,
    }
    if spec.standardize is not True:
        entries["standardize"] = spec.standardize

    solver, damping, stopping, _ = arguments.method
    default_damping = jax.tree.map(table.dtype.type, lm.Nielsen())
    if hash_of_settings(damping) != hash_of_settings(default_damping):
        entries["damping"] = hash_of_settings(damping)
    if type(stopping) is Plateau:
        entries["options"] = scalar_fields(arguments.rules) | scalar_fields(stopping)
    else:
        entries["stopping"] = hash_of_settings(stopping)
    if type(solver) not in (lm.Solver, lm.Primal, lm.Dual):  # These all take the same steps.
        entries["solver"] = hash_of_settings(solver.replace(mixed_precision=False))

    probe = probes.of_likelihood(spec.likelihood, table.outputs)
    if probe is not None:
        entries["likelihood's code"] = probe.tolist()
    return entries


class NetworkRunner(DistributedRunner):
    """The runner of `jbrnn.distributed.fit`."""

    has_targets = True
    independent_fits = "members"

    def keys_and_arrays(self, state: State) -> tuple[State, State]:
        state = jax.device_get(state)
        return state_keys.keys(state), state_keys.as_written(state)

    def resume(self, problem: Fit, first: State) -> State:
        """Returns the checkpoint's state if there is one, and otherwise the first state."""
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
        is_same_fit = self.fetch(self.call(_has_logged_error, problem, first, state))
        if not jax.device_get(is_same_fit):
            raise ValueError(
                f"{path} is the checkpoint of a fit that differs in its groups or code: its "
                "weights no longer give the error that they gave. Delete it, or choose another "
                "path."
            )
        return state


def _latent_identity(arguments: Arguments) -> list[Any] | None:
    """Returns the identity of any latent term.

    It lists a hash of the terms, the number of rows that they are learned on, and the number of
    inducing rows. Local blocks add their settings.
    """
    if arguments.terms is None:
        return None
    form = arguments.form
    terms = jax.tree.map(hash_of_arrays, dataclasses.replace(arguments.terms, x_scaling=None))
    record = latent_terms.terms_record(terms, arguments.spec.policy)
    inducing_rows = 0
    if isinstance(form, Inducing):
        inducing_rows = form.size
    entries = [hash_of_settings(record), form.sample_size(arguments.table.length), inducing_rows]
    if isinstance(form, Local):
        entries.append(repr(form))
    return entries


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
    problem = WholeFit(training).problem(training.mean, beta)
    rmse = training.rmse(problem.loss(state.optimizer.params).aux)
    tolerance = 1e-4 * training.y_scaling.scale
    is_close = jnp.isclose(rmse, history.rmse[-1], rtol=1e-3, atol=tolerance, equal_nan=True)
    return is_close.all() | (state.steps == 0)
