"""Checks a fit's arguments against each other, and places them on the device."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import lm
from jbrnn.auto import automatic, second_member
from jbrnn.auto.policy import Policy
from jbrnn.auto.terms import Automatic
from jbrnn.brnn import data, differentiation, model_parts, plan
from jbrnn.brnn.model_parts import Kernels, NetworkArguments
from jbrnn.brnn.options import Options
from jbrnn.brnn.request import Alpha, Arguments, RidgeStart, Spec, WarmStart
from jbrnn.core import cells, checks, columns, known_noise, padding, parts
from jbrnn.core.checks import Data
from jbrnn.core.derivatives import refused
from jbrnn.core.layout import Layout
from jbrnn.core.trees import PyTree
from jbrnn.latent.interface import Latent
from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.noise import Noise
from jbrnn.lm import solvers
from jbrnn.networks import building, modules
from jbrnn.networks import fixed as fixed_effects
from jbrnn.networks.additive import Additive
from jbrnn.networks.building import Groups, Neurons
from jbrnn.networks.dense import Activation
from jbrnn.networks.network import MeanFunction, Network, row_format_of
from jbrnn.networks.subset import Subset
from jbrnn.posterior import members as ensemble
from jbrnn.posterior import more_rows
from jbrnn.posterior.model import Model
from jbrnn.priors import base as prior_base
from jbrnn.priors.base import Broad, ByGroup, ByInput, Prior

DEFAULTS = Options()
MOST_MEMBERS = 1000
MOST_EPOCHS = 1_000_000  # The history has room for every epoch up to the limit.


def parse(
    key: Array,
    x: Data,
    y: Data,
    *,
    neurons: Neurons | None = None,
    activation: Activation | None = None,
    groups: Groups | None = None,
    network: Network | None = None,
    kernel: Kernels | None = None,
    inducing: int | bool | str = "auto",
    rank: int | str = "auto",
    form: Latent | None = None,
    fixed: Any = None,
    intercept: bool = True,
    likelihood: Likelihood | None = None,
    prior: Prior | str | PyTree | None = None,
    alpha: Alpha | None = None,
    beta: float | Array | None = None,
    standardize: bool | str = True,
    weights: Data | None = None,
    observed: Data | None = None,
    noise: Data | None = None,
    members: int = 1,
    start: Model | None = None,
    validation: Sequence[Data] | None = None,
    solver: lm.Solver | str = "auto",
    options: Options = DEFAULTS,
    axis_name: Hashable | None = None,
    may_use_blocks: bool = True,
) -> tuple[Arguments, Layout]:
    """Returns the arguments of `fit` as its program takes them, and the layout of the data.

    Args:
        may_use_blocks: Whether a large table may have local blocks, which need all of it at once.
    """
    key = checks.key(key)
    members = checks.whole_number("members", members, most=MOST_MEMBERS)
    _check_settings(options, standardize)
    method, rules = options.parts(solvers.checked(solver))
    epochs = epoch_limit(options.epochs)
    if prior is not None:
        prior = prior_base.checked(prior)
    network = modules.as_network(network)
    described = NetworkArguments(neurons, activation, groups, network)
    of_network = (*described, prior, alpha)
    mentions_network = any(given is not None for given in of_network)
    wishes = plan.Wishes(inducing, rank, form, may_use_blocks, mentions_network)
    y, weights, observed = cells.split(observed, y, weights)
    noise = known_noise.checked(noise, y, weights, observed)

    warm_start = None
    if start is None:
        is_automatic = isinstance(kernel, str | Automatic)
        x, row_format = data.for_network(network, x, y, kernel, fixed, likelihood)
        table, likelihood, layout = data.outcome(
            x, y, weights, likelihood, axis_name, relative=is_automatic
        )
        shape = padding.rows_of(x, table.length), table.inputs, likelihood.outputs(table.outputs)
        effects = _fixed_columns(fixed, table.inputs, layout)
        function, terms, policy = model_parts.of(
            shape, layout.columns, described, kernel, effects, likelihood.exposure_column, intercept
        )
        function = building.with_row_format(function, row_format)
        prior = _prior_for(function, prior, policy)
        spec = Spec(function, likelihood, prior, standardize, members, epochs, policy)
    else:
        ensemble.count(start, "start")
        start = ensemble.linear_if_chosen(start)
        others = (*described, kernel, fixed, likelihood, None if intercept is True else intercept)
        spec = _spec_of(start, others, wishes, prior, standardize, members, epochs)
        layout = start.layout
        table = more_rows.with_targets(start, x, y, weights, axis_name)
        more_rows.require_positive(start, y, weights)
        observed = layout.cells_in_order(observed, y)
        noise = layout.cells_in_order(noise, y)
        terms = None if start.latent is None else ensemble.first(start).terms
        wishes = wishes.for_going_on(terms)
        warm_start = _warm_start(start)
    require_groups(spec)

    if noise is not None and beta is not None:
        raise ValueError("noise gives the variances that beta stands for. Leave one of them out.")
    table = more_rows.with_noise(table, noise, spec.likelihood, start)
    alpha = hyperparameter("alpha", alpha, table.dtype)
    beta = hyperparameter("beta", beta, table.dtype)
    held_out, held_out_cells = data.validation(validation, table, layout, spec, axis_name)
    if observed is not None or held_out_cells is not None:
        spec = _with_gaps(spec)
        table = cells.marked(table, observed)
        held_out = held_out and cells.marked(held_out, held_out_cells)
    method, rules = as_arrays((method, rules), table.dtype)
    arguments = Arguments(key, table, spec, method, rules, held_out, warm_start, alpha, beta, terms)

    if start is not None:
        arguments = arguments._replace(of_ridge=_ridge_start(start, spec, alpha))
    effects = fixed_effects.columns_of(spec.mean_function)
    host = None
    if terms is not None or effects:
        fetch = plan.needs_host_rows(arguments, wishes)
        host = data.on_the_host(x, weights, layout, table, fetch=fetch)
    if host is not None and effects and start is None:
        design = host.x[np.ix_(host.is_counted, np.array(effects))]
        fixed_effects.require_estimable(design, spec.mean_function, layout.columns)
    if terms is not None and terms.codes:
        terms.check_rows(checks.in_order("x", x, layout.columns, table.inputs), weights)
    arguments = _placed(plan.plan(arguments, wishes, host, observed))
    return differentiation.of_learned_starts(arguments), layout


def epoch_limit(epochs: int, name: str = "epochs") -> int:
    """Checks a limit on the epochs."""
    return checks.whole_number(name, epochs, most=MOST_EPOCHS)


def require_groups(spec: Spec) -> None:
    """Refuses a prior by groups for a network without them, and one by inputs without a table."""
    has_groups = isinstance(fixed_effects.bare(spec.mean_function), Additive)
    if isinstance(spec.prior, ByGroup) and not has_groups:
        raise ValueError('prior="group" needs `groups` of inputs.')
    if isinstance(spec.prior, ByInput) and row_format_of(spec.mean_function) is not None:
        raise ValueError('prior="input" needs x as a table. Pass a pytree of names instead.')


def as_arrays(rules: PyTree, dtype: np.dtype) -> PyTree:
    """Returns the parts of a method with their fields as arrays, which have no derivative."""
    return refused(parts.as_arrays(rules, dtype), "the options of a fit")


def hyperparameter(name: str, value: Any, dtype: np.dtype, *, zero: bool = False) -> Any:
    """Checks and places numbers that are positive, or may also be zero. They may come by name."""
    if isinstance(value, Mapping):
        return {group: hyperparameter(name, a, dtype, zero=zero) for group, a in value.items()}
    if value is None:
        return None
    value = checks.as_numbers(name, value)
    if isinstance(value, np.ndarray):
        for number in value.flat:
            checks.within(name, float(number), 0, ends=zero)
    return checks.place(value, dtype)


def _check_settings(options: Any, standardize: Any) -> None:
    if not isinstance(options, Options):
        raise ValueError(f"options must be a jbrnn.Options, not {options!r}.")
    is_known = isinstance(standardize, bool | np.bool_ | str)
    if not is_known or standardize not in (True, False, "range", "robust"):
        raise ValueError(
            f'standardize must be True, False, "range" or "robust", not {standardize!r}.'
        )


def _fixed_columns(given: Any, inputs: int, layout: Layout) -> tuple[int, ...]:
    if given is None or (not isinstance(given, slice) and not np.size(given)):
        return ()
    return tuple(dict.fromkeys(columns.positions("fixed", given, inputs, layout.columns)))


def _prior_for(function: MeanFunction, prior: Prior | None, policy: Policy) -> Prior:
    if fixed_effects.has_network(function):
        return prior or Prior()
    # The automatic model decides for itself whether there is a network.
    if prior is not None and policy.estimates_variances:
        raise ValueError("prior is the network's, and there is none. Pass neurons too.")
    return Broad()


def _spec_of(
    start: Model,
    others: Sequence[Any],
    wishes: plan.Wishes,
    prior: Prior | None,
    standardize: bool | str,
    members: int,
    epochs: int,
) -> Spec:
    """Returns the spec of a fit that goes on from a model. The `others` must not be given."""
    size = ensemble.count(start, "start")
    differs = members not in (1, size) or standardize not in (True, start.standardize)
    if differs or wishes.rank != "auto" or any(given is not None for given in others):
        raise ValueError(
            "start brings its own network, likelihood, members and scaling, and any kernel "
            "and fixed effects. Leave those arguments out."
        )
    if isinstance(start.mean_function, Subset):
        raise ValueError("start has a posterior over a subset of its weights, so it cannot go on.")
    if not fixed_effects.has_network(start.mean_function):
        prior = None
    return Spec(
        mean_function=start.mean_function,
        likelihood=start.likelihood,
        prior=prior or start.partition,
        standardize=start.standardize,
        members=size,
        epochs=epochs,
        policy=automatic.of_model(start),
    )


def _warm_start(start: Model) -> WarmStart:
    return WarmStart(
        params=start.params,
        alpha=start.alpha,
        noise=Noise(start.fitted_beta, start.thresholds),
        occam=start.occam,
        scalings=(start.x_scaling, start.y_scaling),
        noise_correlation=start.noise_correlation,
        second=second_member.Start.of(start),
        partition=start.partition,
        has_ridge=start.ridge is not None,
    )


def _ridge_start(start: Model, spec: Spec, alpha: Alpha | None) -> RidgeStart | None:
    """Returns the start of the linear model, which takes any given alpha that suits it."""
    choices = ensemble.choices_of_ridge(start)
    if start.ridge is None or (choices is not None and not choices.any()):
        return None
    linear = start.as_ridge_regression()
    if isinstance(alpha, Mapping):
        alpha = {name: a for name, a in alpha.items() if name in linear.alpha and not jnp.ndim(a)}
    spec = dataclasses.replace(spec, mean_function=linear.mean_function, prior=linear.partition)
    return RidgeStart(start.ridge.choice, spec, _warm_start(linear), alpha)


def _with_gaps(spec: Spec) -> Spec:
    if not spec.likelihood.has_additive_noise:
        raise ValueError(
            "observed can leave out single cells only with Gaussian or StudentT noise. For "
            f"{spec.likelihood}, leave out whole rows, or fit each column by itself."
        )
    return dataclasses.replace(spec, has_gaps=True)


def _placed(arguments: Arguments) -> Arguments:
    """Places any kernel terms and their form."""
    if arguments.terms is None:
        return arguments
    dtype = arguments.table.dtype

    def place(leaf: Any) -> Array:
        if isinstance(leaf, np.ndarray) and leaf.dtype == np.int32:  # A sparse form's indices.
            return jax.device_put(leaf)
        return checks.place(checks.as_numbers("form", leaf), dtype)

    form = jax.tree.map(place, arguments.form)
    return arguments._replace(terms=arguments.terms.on_device(dtype), form=form)
