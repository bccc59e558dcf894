"""From a fit's arguments to its mean function, its kernel terms and its policy."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from jbrnn.auto import terms as automatic_terms
from jbrnn.auto.automatic import AutomaticModel, BesideEffects
from jbrnn.auto.policy import Policy
from jbrnn.auto.terms import Automatic
from jbrnn.core import checks
from jbrnn.core.checks import Names
from jbrnn.kernels.base import Kernel
from jbrnn.kernels.terms import Terms
from jbrnn.networks import building
from jbrnn.networks.dense import Activation
from jbrnn.networks.fixed import Fixed
from jbrnn.networks.intercept import Intercept, Zero
from jbrnn.networks.network import MeanFunction, Network

OTHER_INPUTS = "other inputs"  # The network's group, if it does not read all columns.
_NEEDS_INTERCEPT = (
    "intercept=False is for kernel terms of your own choice and fixed effects, without a network. "
    "A network has biases of its own."
)

Kernels: TypeAlias = Kernel | Mapping[str, Kernel] | Automatic | str


class NetworkArguments(NamedTuple):
    """Those of `fit` that describe a network."""

    neurons: building.Neurons | None
    activation: Activation | None
    groups: building.Groups | None
    network: Network | None

    @property
    def describe_one(self) -> bool:
        return any(given is not None for given in (self.neurons, self.groups, self.network))


class ModelParts(NamedTuple):
    mean_function: MeanFunction
    terms: Terms | None
    policy: Policy


def of(
    shape: tuple[int, int, int],
    columns: Names,
    described: NetworkArguments,
    kernel: Kernels | None,
    effects: tuple[int, ...],
    exposure: int | None,
    intercept: bool,
) -> ModelParts:
    """Returns the parts for a shape of (rows, inputs, outputs).

    Args:
        effects, exposure: Those columns, which no term and no built-in network reads.
    """
    n, inputs, _ = shape
    policy = Policy()
    checks.switch("intercept", intercept)
    if kernel is None and not effects and not intercept:
        raise ValueError(_NEEDS_INTERCEPT)
    if kernel is None and not effects:
        spare = exposure is not None
        network = building.architecture(shape, columns, **described._asdict(), spare=spare)
        return ModelParts(network, None, policy)
    if isinstance(kernel, str):
        checks.choice("A kernel that is no jbrnn.kernels.Kernel", kernel, ("auto",))
        kernel = Automatic()
    unread = {j for j in (*effects, exposure) if j is not None}
    terms = None
    if isinstance(kernel, Automatic):
        policy = BesideEffects() if kernel.random_effects else AutomaticModel()
        terms = kernel.terms(n, inputs, unread)
        unread |= kernel.columns_apart
    elif kernel is not None:
        terms = Terms.of(kernel, inputs, columns, unread)
        unread |= set(terms.codes)
    others = [j for j in range(inputs) if j not in unread]
    function = _network(shape, columns, described, others, terms is not None, policy)
    if not intercept:
        if policy != Policy() or not isinstance(function, Intercept):
            raise ValueError(_NEEDS_INTERCEPT)
        function = Zero(function.outputs)
    if effects:
        function = Fixed(function, effects)
    return ModelParts(function, terms, policy)


def _network(
    shape: tuple[int, int, int],
    columns: Names,
    described: NetworkArguments,
    inputs: list[int],
    has_terms: bool,
    policy: Policy,
) -> MeanFunction:
    """Returns the network on these inputs, or an intercept where there is none."""
    _, all_inputs, outputs = shape
    if not described.describe_one and not policy.estimates_variances:
        neurons = automatic_terms.neurons(len(inputs), outputs)
        if neurons is None:
            return Intercept(outputs, is_learned=False)
        described = described._replace(neurons=neurons, activation=described.activation or "gelu")
    if not described.describe_one and (has_terms or not inputs):
        if described.activation is not None:
            raise ValueError("Beside kernel terms, a network needs its neurons too.")
        return Intercept(outputs)
    if len(inputs) < all_inputs and described.groups is None and described.network is None:
        if not inputs:
            raise ValueError("x has no column left for a network. Leave out neurons.")
        described = described._replace(groups={OTHER_INPUTS: inputs})
    return building.architecture(shape, columns, **described._asdict(), spare=True)
