"""The choices that shape a compiled fit, and what they cost."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax import Array

from jbrnn.brnn import priors
from jbrnn.brnn.curvature import Form
from jbrnn.brnn.dual import Dual
from jbrnn.brnn.likelihoods.base import Likelihood
from jbrnn.brnn.likelihoods.numbers import Numbers
from jbrnn.brnn.primal import Primal
from jbrnn.core import axes, device
from jbrnn.core.jacobian import Jacobian
from jbrnn.core.rows import Rows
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
    workers: str | None = None  # The mapped axis that the members are dealt out over.
    mixed: bool = False  # Whether the epochs may take a rough curvature.

    def cost(self, data: Rows, n: int | None = None) -> Cost:
        """The form with the smaller matrix, unless `solver` names one. Refuses what cannot fit.

        It is for these rows, or for n like them.
        """

        def jacobian(x: Array) -> Jacobian:
            return self.network.linearize(self.network.init(jax.random.key(0), x[0]), x)[1]

        n, held = (axes.length(data.x, data.axis), len(data.x)) if n is None else (n, n)
        inputs, dtype = data.x.shape[1], data.x.dtype
        shapes = jax.eval_shape(jacobian, jax.ShapeDtypeStruct((n, inputs), dtype))
        _, q, m = shapes.shape
        smaller = "dual" if m > n * q else "primal"
        solver = smaller if self.solver == "auto" else self.solver
        form, kept = (Dual, (n * q) ** 2 + n * inputs) if solver == "dual" else (Primal, m**2)
        held = n if solver == "dual" else held
        working = (form.working_size(shapes, self._separate) + 2 * held * inputs) * dtype.itemsize
        device.require_memory(
            working + (self.members - 1) * kept * dtype.itemsize,
            f"The {solver} form for {n:,} rows and {m:,} parameters",
            f"Use fewer neurons, inputs{', members' * (self.members > 1)} or rows."
            if solver == smaller
            else f'Use solver="{smaller}".',
        )
        return Cost(solver, working)

    def form(self, solver: str, params: PyTree, prior: priors.Prior, x: Array) -> Form:
        if solver == "primal":
            return Primal(separate=self._separate, mixed=self.mixed)
        jacobian = self.network.linearize(params, x)[1]
        return Dual.prepare(jacobian, self._separate, prior.by_input)

    def each_member(self, member: Callable[..., T], *own: PyTree, data: Rows) -> T:
        """Calls `member` with each one's own arguments, for a fit to these rows."""
        if self.members == 1:
            return member(*own)
        return axes.batch(member, *own, over=self.workers, bytes_each=self.cost(data).working)

    @property
    def _separate(self) -> bool:
        """Whether there are several outputs with a beta each."""
        return isinstance(self.likelihood, Numbers) and self.network.outputs > 1
