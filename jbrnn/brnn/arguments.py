"""The door of a fit: checks its arguments against each other, and places them."""

import dataclasses
from collections.abc import Hashable, Sequence

from jax import Array

from jbrnn.brnn import model, priors
from jbrnn.brnn.likelihoods.base import Likelihood
from jbrnn.brnn.likelihoods.classes import Classes
from jbrnn.brnn.likelihoods.numbers import Gaussian
from jbrnn.brnn.model import Layout, Model
from jbrnn.brnn.options import Default, Options
from jbrnn.brnn.plan import MOST_MEMBERS, SOLVERS, Plan
from jbrnn.brnn.program import Job, epoch_limit
from jbrnn.brnn.start import Given, Warm
from jbrnn.core import checks, labels
from jbrnn.core.checks import Data, Table
from jbrnn.core.labels import Labels
from jbrnn.core.trees import PyTree
from jbrnn.networks.building import Groups, Neurons, architecture
from jbrnn.networks.dense import Activation
from jbrnn.networks.network import Network

DEFAULTS = Options()


def job(
    key: Array,
    x: Data,
    y: Data,
    *,
    neurons: Neurons | None = None,
    activation: Activation | None = None,
    groups: Groups | None = None,
    network: Network | None = None,
    likelihood: Likelihood | None = None,
    prior: str | PyTree | None = None,
    weights: Data | None = None,
    members: int = 1,
    start: Model | None = None,
    validation: Sequence[Data] | None = None,
    solver: str = "auto",
    options: Options = DEFAULTS,
    axis_name: Hashable | None = None,
) -> Job:
    """Takes `fit`'s arguments."""
    key, members = checks.key(key), checks.whole_number("members", members, most=MOST_MEMBERS)
    checks.choice("solver", solver, SOLVERS)
    choice = None if prior is None else priors.choice(prior)
    if start is None:
        table, likelihood, layout = outcome(x, y, weights, likelihood, axis_name)
        shape = table.length, table.inputs, likelihood.outputs(table.outputs)
        built = architecture(
            shape,
            layout.columns,
            neurons=neurons,
            activation=activation,
            groups=groups,
            network=network,
        )
        plan = Plan(built, likelihood, choice or "layer", solver, members)
    else:
        size = model.members(start, "start")
        if members not in (1, size) or any(
            given is not None for given in (neurons, activation, groups, network, likelihood)
        ):
            raise ValueError(
                "start brings its own network, likelihood and members. Leave those arguments out."
            )
        layout, table = start._layout, rows_for(start, x, y, weights, axis_name)
        plan = Plan(start._network, start._likelihood, choice or start._prior, solver, size)
    given = Given(
        table,
        Default.of(options, table.dtype),
        None if validation is None else _validation(validation, table, layout, axis_name),
        None if start is None else Warm.of(start),
    )
    plan = dataclasses.replace(plan, mixed=bool(options.mixed_precision))
    return Job(key, given, plan, epoch_limit(options.epochs), layout)


def outcome(
    x: Data,
    y: Data,
    weights: Data | None,
    likelihood: Likelihood | None,
    axis_name: Hashable | None = None,
) -> tuple[Table, Likelihood, Layout]:
    """The rows with any classes as numbers, and the likelihood without its labels."""
    likelihood, classes = Gaussian() if likelihood is None else likelihood, None
    if not isinstance(likelihood, Likelihood):
        raise ValueError(
            "likelihood must be made from one of jbrnn.likelihoods, as in Bernoulli() or "
            f"Categorical(3), not be {likelihood!r}."
        )
    if isinstance(likelihood, Classes):
        if likelihood.labels is None:
            classes = labels.find(y, weights, likelihood.k, ordered=likelihood.ordered)
        else:
            classes = Labels.of(likelihood.labels)
        likelihood = dataclasses.replace(likelihood, k=len(classes.values), labels=None)
        y = classes.encode(y, weights)
    table = checks.table(x, y, weights, axis_name)
    names = checks.column_names(y) if table.outputs > 1 else None
    return (
        table,
        likelihood,
        Layout(checks.column_names(x), table.y.shape[1:] == (1,), classes, names),
    )


def rows_for(
    fitted: Model, x: Data, y: Data, weights: Data | None, axis_name: Hashable | None = None
) -> Table:
    """More rows of the kind that a model was fitted on."""
    outputs = 1 if fitted.classes else fitted._network.outputs
    return _like(
        fitted._layout,
        fitted.x_scaling.scale.shape[-1],
        outputs,
        x,
        y,
        weights,
        axis_name=axis_name,
    )


def _like(
    layout: Layout,
    inputs: int,
    outputs: int,
    x: Data,
    y: Data,
    weights: Data | None = None,
    *,
    axis_name: Hashable | None,
) -> Table:
    y = layout.in_order(y) if layout.classes is None else layout.classes.encode(y, weights)
    table = checks.table(checks.in_order("x", x, layout.columns, inputs), y, weights, axis_name)
    if (table.inputs, table.outputs) != (inputs, outputs):
        raise ValueError(
            f"x and y must have {inputs} and {outputs} columns, as the training rows do, not "
            f"shapes {table.x.shape} and {table.y.shape}."
        )
    return table


def _validation(
    validation: Sequence[Data], table: Table, layout: Layout, axis_name: Hashable | None
) -> Table:
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise ValueError("validation must be (x, y) or (x, y, weights), of rows not trained on.")
    try:
        return _like(layout, table.inputs, table.outputs, *validation, axis_name=axis_name)
    except ValueError as error:
        raise ValueError(f"In validation: {error}") from None
