"""A fit's arguments once they have been checked, as the compiled program takes them."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
from jax import Array

from jbrnn import lm
from jbrnn.auto import second_member
from jbrnn.auto.policy import Policy
from jbrnn.core.checks import Table
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.core.warping import Units
from jbrnn.inference.mackay import MacKay
from jbrnn.inference.observations import Observations
from jbrnn.kernels.terms import Terms
from jbrnn.latent.absent import Absent
from jbrnn.latent.interface import Latent
from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.noise import Noise
from jbrnn.networks.network import MeanFunction
from jbrnn.priors import partition
from jbrnn.priors.base import Prior
from jbrnn.priors.partition import Partition

Alpha: TypeAlias = float | Array | Mapping[str, float | Array]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Spec:
    """The choices that are compiled into a fit.

    Attributes:
        prior: It may be a model's, already divided among the weights.
        epochs: The most that run.
        workers: The mapped axis that the members are dealt out over.
        has_gaps: Whether y has empty cells.
        stays_at_mode: Whether the posterior of classes stays centred on the weights.
    """

    mean_function: MeanFunction
    likelihood: Likelihood
    prior: Prior | Partition
    standardize: bool | str = True
    members: int = 1
    epochs: int = 1
    policy: Policy = dataclasses.field(default_factory=Policy)
    workers: str | None = None
    has_gaps: bool = False
    stays_at_mode: bool = False

    @property
    def observations(self) -> Observations:
        return Observations(self.likelihood, self.has_gaps)

    def partition(self, params: PyTree, inputs: int) -> Partition:
        """Returns the prior's groups among parameters of these shapes."""
        if isinstance(self.prior, Partition):
            return self.prior
        return partition.of_function(self.mean_function, self.prior, params, inputs)


@pytree
class WarmStart:
    """What a fit takes over from a model. Nothing in it depends on that model's rows.

    Attributes:
        scalings: Those of x and of y.
        has_ridge: Whether the model carries a linear alternative.
    """

    params: PyTree
    alpha: dict[str, Array]
    noise: Noise
    occam: Array
    scalings: tuple[Units, Units]
    noise_correlation: Array | None = None
    second: second_member.Start | None = None
    partition: Partition = static()
    has_ridge: bool = static(default=False)


class RidgeStart(NamedTuple):
    """How a start's linear alternative goes on, in the members whose `choice` is 1."""

    choice: Array
    spec: Spec
    start: WarmStart
    alpha: Alpha | None


class Arguments(NamedTuple):
    """The arguments, on the device.

    Attributes:
        terms, form: Any kernel terms, and how they are factorized.
        trained: Weights that stay as they are.
        of_ridge: It is there unless the host knows that the start is a network in all members.
        second: The plan of the automatic model's second member, if it has one.
    """

    key: Array
    table: Table
    spec: Spec
    method: lm.Method
    rules: MacKay
    validation: Table | None = None
    start: WarmStart | None = None
    alpha: Alpha | None = None
    beta: Array | None = None
    terms: Terms | None = None
    form: Latent = Absent()
    trained: PyTree = None
    of_ridge: RidgeStart | None = None
    second: second_member.Plan | None = None
