"""Checks a fit's arguments against each other, and places them."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from jbrnn import lm, priors
from jbrnn.brnn import model
from jbrnn.brnn.config import Config
from jbrnn.brnn.evidence import MacKay
from jbrnn.brnn.model import Layout, Model
from jbrnn.brnn.options import Options
from jbrnn.core import checks, labels, parts, scaling
from jbrnn.core.checks import Data, Table
from jbrnn.core.labels import Labels
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.likelihoods import Gaussian, Likelihood, Noise
from jbrnn.likelihoods.classes import Classes
from jbrnn.lm.implicit import refused
from jbrnn.networks.additive import Additive
from jbrnn.networks.building import Groups, Neurons, architecture
from jbrnn.networks.dense import Activation
from jbrnn.networks.network import Network
from jbrnn.priors.partition import Partition

Alpha: TypeAlias = float | Array | Mapping[str, float | Array]

DEFAULTS = Options()
SOLVERS = {"auto": lm.Solver(), "primal": lm.Primal(), "dual": lm.Dual()}
SCALERS = {True: scaling.standard, False: scaling.identity, "range": scaling.unit_range}
MOST_MEMBERS = 1000
MOST_EPOCHS = 1_000_000  # The history has room for every epoch up to the limit.


@pytree
class WarmStart:
    """What a fit takes over from a model. Nothing in it depends on that model's rows."""

    params: PyTree
    alpha: dict[str, Array]
    noise: Noise
    occam: Array
    scalings: tuple[Scaling, Scaling]
    partition: Partition = static()


class Arguments(NamedTuple):
    """A fit's arguments, checked and placed."""

    key: Array
    table: Table
    config: Config
    method: lm.Method
    evidence: MacKay
    validation: Table | None = None
    start: WarmStart | None = None
    alpha: Alpha | None = None
    beta: Array | None = None


def parse(
    key: Array,
    x: Data,
    y: Data,
    *,
    neurons: Neurons | None = None,
    activation: Activation | None = None,
    groups: Groups | None = None,
    network: Network | None = None,
    likelihood: Likelihood | None = None,
    prior: priors.Prior | str | PyTree | None = None,
    alpha: Alpha | None = None,
    beta: float | Array | None = None,
    standardize: bool | str = True,
    weights: Data | None = None,
    members: int = 1,
    start: Model | None = None,
    validation: Sequence[Data] | None = None,
    solver: lm.Solver | str = "auto",
    options: Options = DEFAULTS,
    axis_name: Hashable | None = None,
) -> tuple[Arguments, Layout]:
    """Takes `fit`'s arguments."""
    key, members = checks.key(key), checks.whole_number("members", members, most=MOST_MEMBERS)
    if not isinstance(options, Options):
        raise ValueError(f"options must be a jbrnn.Options, not {options!r}.")
    if not isinstance(standardize, bool | np.bool_ | str) or standardize not in SCALERS:
        raise ValueError(f'standardize must be True, False or "range", not {standardize!r}.')
    rules, epochs = options._parts(solver_of(solver)), epoch_limit(options.epochs)
    chosen, warm = None if prior is None else priors.base.checked(prior), None
    built_in: dict[str, Any] = {"neurons": neurons, "activation": activation, "groups": groups}
    if start is None:
        table, likelihood, layout = outcome(x, y, weights, likelihood, axis_name)
        shape = table.length, table.inputs, likelihood.outputs(table.outputs)
        built = architecture(shape, layout.columns, network=network, **built_in)
        config = Config(built, likelihood, chosen or priors.Prior(), standardize, members, epochs)
    else:
        size, own = model.members(start, "start"), start._standardize
        prior = chosen or start._prior
        others = any(given is not None for given in (*built_in.values(), network, likelihood))
        if others or members not in (1, size) or standardize not in (True, own):
            raise ValueError(
                "start brings its own network, likelihood, members and scaling. Leave those "
                "arguments out."
            )
        layout, table = start._layout, rows_for(start, x, y, weights, axis_name)
        config = Config(start._network, start._likelihood, prior, own, size, epochs)
        learned = _if_held((start.alpha, start.beta, start._occam), options)
        warm = WarmStart(
            params=start.params,
            alpha=learned[0],
            noise=Noise(learned[1], start.thresholds),
            occam=learned[2],
            scalings=(start.x_scaling, start.y_scaling),
            partition=start._prior,
        )
    require_groups(config)
    given = hyperparameter("alpha", alpha, table.dtype), hyperparameter("beta", beta, table.dtype)
    held_out = None if validation is None else _validation(validation, table, layout, axis_name)
    (method, evidence), given = as_arrays(rules, table.dtype), _if_held(given, options)
    return Arguments(key, table, config, method, evidence, held_out, warm, *given), layout


def solver_of(solver: lm.Solver | str) -> lm.Solver:
    if isinstance(solver, parts.Part | type):
        return solver
    checks.choice("solver", solver, SOLVERS)
    return SOLVERS[solver]


def epoch_limit(epochs: int, name: str = "epochs") -> int:
    return checks.whole_number(name, epochs, most=MOST_EPOCHS)


def require_groups(config: Config) -> None:
    if isinstance(config.prior, priors.ByGroup) and not isinstance(config.network, Additive):
        raise ValueError('prior="group" needs `groups` of inputs.')


def as_arrays(rules: PyTree, dtype: np.dtype) -> PyTree:
    """With the parts' traced fields as arrays. Those of the host stay there until the call."""
    fields = jax.tree.map(functools.partial(checks.as_numbers, "A part's field"), rules)
    fields = refused(fields, "the options of a fit")
    return jax.tree.map(lambda a: a if isinstance(a, Array) else a.astype(dtype), fields)


def hyperparameter(name: str, value: Any, dtype: np.dtype, *, zero: bool = False) -> Any:
    """Checks and places numbers that are positive, or may also be zero. They may come by name."""
    if isinstance(value, Mapping):
        return {group: hyperparameter(name, a, dtype, zero=zero) for group, a in value.items()}
    if value is None:
        return None
    if isinstance(value := checks.as_numbers(name, value), np.ndarray):
        for number in value.flat:
            checks.within(name, float(number), 0, ends=zero)
    return checks.place(value, dtype)


def _if_held(values: PyTree, options: Options) -> PyTree:
    """Where `hold` is itself on the device, the derivative is left to come out as NaN."""
    if isinstance(options.hold, Array) or options.hold:
        return values
    return refused(values, "alpha or beta, which this fit learns", "Pass Options(hold=True).")


def outcome(
    x: Data,
    y: Data,
    weights: Data | None,
    likelihood: Likelihood | None,
    axis_name: Hashable | None = None,
) -> tuple[Table, Likelihood, Layout]:
    """The rows with any classes as numbers, and the likelihood without its labels."""
    likelihood, classes = Gaussian() if likelihood is None else likelihood, None
    parts.require("likelihood", likelihood, Likelihood, "Bernoulli() or Categorical(3)")
    if isinstance(likelihood, Classes):
        if likelihood.labels is None:
            classes = labels.find(y, weights, likelihood.k, ordered=likelihood.ordered)
        else:
            classes = Labels.of(likelihood.labels)
        likelihood = likelihood.replace(k=len(classes.values), labels=None)
        y = classes.encode(y, weights)
    table = checks.table(x, y, weights, axis_name)
    names = checks.column_names(y) if table.outputs > 1 else None
    layout = Layout(checks.column_names(x), table.y.shape[1:] == (1,), classes, names)
    return table, likelihood, layout


def rows_for(
    fitted: Model, x: Data, y: Data, weights: Data | None, axis_name: Hashable | None = None
) -> Table:
    """More rows of the kind that a model was fitted on."""
    shape = fitted.x_scaling.scale.shape[-1], fitted._targets
    return _like(fitted._layout, *shape, x, y, weights, axis_name=axis_name)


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
