"""The choices that shape a compiled fit, and what they cost."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax import Array
from jax.typing import DTypeLike

from jbrnn.brnn import priors
from jbrnn.brnn.curvature import Form
from jbrnn.brnn.dual import Dual
from jbrnn.brnn.likelihoods.base import Likelihood
from jbrnn.brnn.likelihoods.numbers import Numbers
from jbrnn.brnn.primal import Primal
from jbrnn.core import device
from jbrnn.core.jacobian import Jacobian
from jbrnn.core.trees import PyTree
from jbrnn.networks.network import Architecture

T = TypeVar("T")

SOLVERS = ("auto", "primal", "dual")
MOST_MEMBERS = 1000


class Cost(NamedTuple):
    solver: str
    working: int  # The bytes that one member needs while it is fitted.


@dataclasses.dataclass(frozen=True)
class Plan:
    network: Architecture
    likelihood: Likelihood
    prior: priors.Choice
    solver: str
    members: int = 1

    def cost(self, n: int, inputs: int, dtype: DTypeLike) -> Cost:
        """The form with the smaller matrix, unless `solver` names one. Refuses what cannot fit."""

        def jacobian(x: Array) -> Jacobian:
            return self.network.linearize(self.network.init(jax.random.key(0), x[0]), x)[1]

        x = jax.ShapeDtypeStruct((n, inputs), dtype)
        shapes = jax.eval_shape(jacobian, x)
        _, q, m = shapes.shape
        smaller = "dual" if m > n * q else "primal"
        solver = smaller if self.solver == "auto" else self.solver
        form, kept = (Dual, (n * q) ** 2 + x.size) if solver == "dual" else (Primal, m**2)
        working = (form.working_size(shapes, self._separate) + 2 * x.size) * x.dtype.itemsize
        device.require_memory(
            working + (self.members - 1) * kept * x.dtype.itemsize,
            f"The {solver} form for {n:,} rows and {m:,} parameters",
            f"Use fewer neurons, inputs{', members' * (self.members > 1)} or rows."
            if solver == smaller
            else f'Use solver="{smaller}".',
        )
        return Cost(solver, working)

    def form(self, params: PyTree, prior: priors.Prior, x: Array) -> Form:
        if self.cost(len(x), x.shape[1], x.dtype).solver == "primal":
            return Primal(separate=self._separate)
        return Dual.prepare(self.network.linearize(params, x)[1], self._separate, prior.by_input)

    def each_member(
        self, member: Callable[..., T], *own: PyTree, shape: tuple[int, ...], dtype: DTypeLike
    ) -> T:
        """Calls `member` with each one's own arguments, for an x of this shape and dtype."""
        if self.members == 1:
            return member(*own)
        each = self.cost(shape[0], math.prod(shape[1:]), dtype).working
        return device.batch(member, *own, bytes_each=each)

    @property
    def _separate(self) -> bool:
        """Whether there are several outputs with a beta each."""
        return isinstance(self.likelihood, Numbers) and self.network.outputs > 1
