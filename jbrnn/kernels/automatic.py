"""The terms of `kernel="auto"`. docs/kernel-method.md gives the reasons."""

import dataclasses
from collections.abc import Mapping, Sequence

from jbrnn.kernels.base import Kernel
from jbrnn.kernels.effects import Linear
from jbrnn.kernels.stationary import Matern52, Piecewise
from jbrnn.kernels.terms import Terms

LINEAR, SMOOTH, STEPS = "linear", "smooth", "steps"
MOST_LENGTHS = 512
_FEATURES = (
    128  # Of the piecewise encoding, for all columns. More would outweigh the factorization.
)


@dataclasses.dataclass(frozen=True)
class Automatic:
    """`"auto"`, with named sets of indicators that each get a linear term and nothing else."""

    apart: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)

    @property
    def columns_apart(self) -> set[int]:
        return {j for own in self.apart.values() for j in own}

    def terms(self, rows: int, inputs: int) -> Terms:
        rest = sorted(set(range(inputs)) - self.columns_apart)
        named: dict[str, Kernel] = {}
        if rest:
            own, ard = rest if self.apart else None, len(rest) <= min(rows, MOST_LENGTHS)
            named = {LINEAR: Linear(columns=own), SMOOTH: Matern52(columns=own, ard=ard)}
        if 0 < len(rest) <= min(rows, MOST_LENGTHS):
            pieces = min(32, max(2, _FEATURES // len(rest), min(6, 3 * _FEATURES // len(rest))))
            named[STEPS] = Piecewise(columns=own, ard=True, pieces=pieces)
        named |= {name: Linear(columns=list(own)) for name, own in self.apart.items()}
        return dataclasses.replace(Terms.of(named, inputs, None), automatic=True)
