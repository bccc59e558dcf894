"""Which model to fit, in terms of a table's columns."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jbrnn import kernels, likelihoods
from jbrnn.brnn import Options
from jbrnn.kernels import Kernel
from jbrnn.likelihoods import Likelihood
from jbrnn.networks.building import Groups, Neurons
from jbrnn.networks.dense import Activation
from jbrnn.networks.network import Network

Kernels: TypeAlias = Kernel | Mapping[str, Kernel] | str

# The likelihoods for numbers that have no settings.
LIKELIHOODS: dict[str, Likelihood] = {
    "gaussian": likelihoods.Gaussian(),
    "poisson": likelihoods.Poisson(),
    "negative-binomial": likelihoods.NegativeBinomial(),
    "heteroscedastic": likelihoods.Heteroscedastic(),
}

_FOR_ANY_FEATURES = kernels.Linear, kernels.Gaussian, kernels.Matern52, kernels.Laplace


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The arguments of `jbrnn.fit` that do not follow from the table.

    Attributes:
        neurons, activation, network, prior, solver, inducing, rank, members, options: As there.
        kernel, groups: As there, but their columns are the table's and not its features.
        is_default: Whether `kernel` is "auto" only because nothing was said. Genotypes then get
            their own default, and the columns of a table of records are no inputs.
        likelihood: For numbers, the likelihood itself. For a column of classes, "classes" or
            "ordinal". None takes text for classes, and numbers as normal unless some are wild.
        order: The ordered classes, from the lowest.
        as_in_r: Whether to take the steps of R's brnn.
    """

    kernel: Kernels | None = "auto"
    is_default: bool = False
    neurons: Neurons | None = None
    activation: Activation | None = None
    groups: Groups | None = None
    network: Network | None = None
    prior: Any = None
    solver: Any = "auto"
    inducing: int | bool | str = "auto"
    rank: int | str = "auto"
    members: int = 1
    options: Options = dataclasses.field(default_factory=Options)
    likelihood: Likelihood | str | None = None
    order: Sequence[str] | None = None
    as_in_r: bool = False

    @property
    def is_automatic(self) -> bool:
        return isinstance(self.kernel, str)

    @property
    def describes_a_network(self) -> bool:
        described = self.neurons, self.activation, self.groups, self.network, self.prior
        return self.as_in_r or any(each is not None for each in described)

    @property
    def counts_on_the_columns(self) -> bool:
        """Whether a part of the user's own refers to the table's columns, which must all stay."""
        return self.groups is not None or self.network is not None or self._has_tailored_kernel

    @property
    def takes_indicators(self) -> bool:
        """Whether the model can take a feature more for a column with gaps."""
        return self.network is None and isinstance(self.prior, str | None)

    @property
    def takes_cycles(self) -> bool:
        """Whether it can take several features for a date."""
        return self.takes_indicators and not self._has_tailored_kernel

    @property
    def takes_spare_features(self) -> bool:
        return self.takes_cycles and self.groups is None and not self.as_in_r

    @property
    def _has_tailored_kernel(self) -> bool:
        """Whether a kernel names columns, has a length for each, or is of the user's own class."""
        terms = self.kernel.values() if isinstance(self.kernel, Mapping) else [self.kernel]
        factors = [
            each for term in terms if isinstance(term, Kernel) for each in term.multiplicands()
        ]
        return any(
            type(factor) not in _FOR_ANY_FEATURES
            or factor.columns is not None
            or np.ndim(getattr(factor, "length", 0.0))
            for factor in factors
        )
