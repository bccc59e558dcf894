"""The terms and the network of `kernel="auto"`. docs/method.md gives the reasons."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from jbrnn.kernels.base import Kernel
from jbrnn.kernels.effects import Linear
from jbrnn.kernels.stationary import Matern52, Piecewise
from jbrnn.kernels.terms import Terms

LINEAR = "linear"
SMOOTH = "smooth"
STEPS = "steps"
DEEP = "deep"  # The second member has it in place of the two before.

_MOST_LENGTHS = 512
# The features of the piecewise encoding, for all columns. More would outweigh the factorization.
_FEATURES = 128
# The columns of the network's Jacobian, for all outputs. An epoch whitens every one of them.
_MOST_COLUMNS = 400


@dataclasses.dataclass(frozen=True)
class Automatic:
    """`"auto"`, with what a table's columns say besides.

    Attributes:
        apart: Named sets of indicators, which each get a linear term and nothing else.
        random_effects: Terms on columns of codes. With any, the fit is a mixed model: it has no
            network, y keeps its units, and the variances are REML's. Its predictions are
            calibrated all the same.
        has_shared_terms: False leaves the other inputs to a network, beside sparse equations.
    """

    apart: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    random_effects: Mapping[str, Kernel] = dataclasses.field(default_factory=dict)
    has_shared_terms: bool = True

    @property
    def columns_apart(self) -> set[int]:
        """The columns that neither the network nor the shared terms read."""
        indicators = {j for columns in self.apart.values() for j in columns}
        return indicators | {j for kernel in self.random_effects.values() for j in kernel.columns}

    def terms(self, n: int, inputs: int, excluded: Collection[int] = ()) -> Terms:
        """Returns the terms for n rows. No term reads the `excluded` columns."""
        shared = sorted(set(range(inputs)).difference(excluded, self.columns_apart))
        if not self.has_shared_terms:
            return Terms.of(self.random_effects, inputs, None)
        named = _shared_terms(n, shared, are_all=len(shared) == inputs)
        named |= {name: Linear(columns=list(block)) for name, block in self.apart.items()}
        if not named:
            raise ValueError("x has no column left for the automatic model. Leave out kernel.")
        return Terms.of(named | dict(self.random_effects), inputs, None)


def neurons(inputs: int, outputs: int) -> int | None:
    """Returns the size of the network's hidden layer, or None where it has no network."""
    if not 0 < inputs <= _MOST_LENGTHS:
        return None
    return min(16, max(2, _MOST_COLUMNS // (outputs * (inputs + outputs + 1))))


def _shared_terms(n: int, columns: list[int], *, are_all: bool) -> dict[str, Kernel]:
    """Returns the linear, the smooth and the piecewise term on these columns."""
    if not columns:
        return {}
    count = len(columns)
    chosen = None if are_all else columns
    ard = count <= min(n, _MOST_LENGTHS)
    named = {LINEAR: Linear(columns=chosen), SMOOTH: Matern52(columns=chosen, ard=ard)}
    if ard:
        pieces = min(32, max(2, _FEATURES // count, min(6, 3 * _FEATURES // count)))
        named[STEPS] = Piecewise(columns=chosen, ard=True, pieces=pieces)
    return named
