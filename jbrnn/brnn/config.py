"""The choices that are compiled into a fit, and the memory that they take."""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array

from jbrnn import lm
from jbrnn.core import axes, device
from jbrnn.core.jacobian import Jacobian
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.likelihoods import Likelihood
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.lm import dual, iterative, primal
from jbrnn.networks.additive import Additive
from jbrnn.networks.dense import Dense
from jbrnn.networks.fixed import Fixed, bare
from jbrnn.networks.network import Architecture
from jbrnn.priors import Group, Prior
from jbrnn.priors.partition import FIXED, Partition, Run


class Cost(NamedTuple):
    solver: lm.Solver
    is_whole: bool  # Whether it needs all rows on every shard.
    working_bytes: int  # For one member.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    network: Architecture
    likelihood: Likelihood
    prior: Prior | Partition
    standardize: bool | str = True
    members: int = 1
    epochs: int = 1
    workers: str | None = None  # The mapped axis that the members are dealt out over.
    sample: int = 0  # How many rows any kernel terms are learned on,
    inducing: int = 0  # and how many inducing rows they have, unless they are exact.
    levels: int = 0  # How many more of those stand for the levels of columns of categories.
    terms: int = 0  # How many kernels there are.
    units: int = 0  # Room for the rows that an exact kernel can tell apart, if those are fewer,
    cells: int = 0  # and for all their cells, if correlated outputs are factorized together.
    has_gaps: bool = False  # Whether y has empty cells.
    at_mode: bool = False  # Whether the posterior of classes stays centred on the weights.

    @property
    def by_output(self) -> bool:
        """Whether there are several outputs with a beta each."""
        return isinstance(self.likelihood, Continuous) and self.network.outputs > 1

    def width(self, rows: int, inputs: int) -> int:
        """About that of the widest matrix to factorize, without a trace to count the parameters."""
        if self.sample:
            return (self.inducing + self.levels) or self.cells or min(self.units or rows, rows)
        network, residuals = bare(self.network), rows * self.network.outputs
        if isinstance(network, Additive):
            return min(residuals, sum(a.network.size(len(a.columns)) for a in network.parts))
        return min(residuals, network.size(inputs)) if isinstance(network, Dense) else residuals

    def partition(self, params: PyTree, inputs: int) -> Partition:
        if isinstance(prior := self.prior, Partition):
            return prior
        if isinstance(self.network, Fixed):
            own = dataclasses.replace(self, network=self.network.network)
            found, flat = own.partition(params.network, inputs), (params.effects.size,)
            return dataclasses.replace(found, runs=(*found.runs, Run(FIXED, flat, ())))
        labels = jax.tree.leaves(self.network.labels(params, inputs if prior._by_input else None))
        layers = [Group(each.name, () if each.axis is None else (each.axis,)) for each in labels]
        if prior._by_input and not any(group.axes for group in layers):
            raise ValueError(
                'prior="input" needs an array with an axis for the inputs. Let network.init take '
                "that axis's length from x.shape[1]."
            )
        return Partition.of(prior, params, jax.tree.unflatten(jax.tree.structure(params), layers))

    def cost(self, solver: lm.Solver, data: Rows, n: int | None = None) -> Cost:
        """For these rows, or n like them. It refuses what cannot fit.

        "auto" turns to the iterative solver where neither exact form would.
        """

        def jacobian(x: Array) -> Jacobian:
            return self.network.linearize(self.network.init(jax.random.key(0), x[0]), x)[1]

        given = n
        n, held = (axes.length(data.x, data.axis), len(data.x)) if n is None else (n, n)
        inputs, dtype = data.x.shape[1], data.x.dtype
        shapes = jax.eval_shape(jacobian, jax.ShapeDtypeStruct((n, inputs), dtype))
        _, q, m = shapes.shape
        if self.sample:
            size = self._kernel_cost(solver, (n, q, m), inputs, dtype.itemsize)
            return Cost(solver, not self.inducing, size)
        if isinstance(solver, lm.Iterative):
            form, kept = "iterative", m * (solver.rank + iterative.DRAWS)
            working = iterative.working_size(m, solver.rank, solver.probes)
            working += 2 * held * (inputs + q)
        elif solver._is_dual(n, q, m):
            form, kept = "dual", (n * q) ** 2 + n * inputs
            working = dual.working_size(shapes) + 2 * n * inputs
        else:
            form, kept = "primal", m**2
            working = primal.working_size(shapes, self.by_output) + 2 * held * inputs
        needed = (working + (self.members - 1) * kept) * dtype.itemsize
        if type(solver) is lm.Solver and needed > (device.memory() or needed):
            return self.cost(lm.Iterative(), data, given)
        remedy = f"Use fewer neurons, inputs{', members' * (self.members > 1)} or rows."
        device.require_memory(
            needed,
            f"The {form} form for {n:,} rows and {m:,} parameters",
            remedy if form == "iterative" else 'Use solver="auto".',
        )
        return Cost(solver, form == "dual", working * dtype.itemsize)

    def _kernel_cost(
        self, solver: lm.Solver, shape: tuple[int, int, int], inputs: int, itemsize: int
    ) -> int:
        (n, q, m), held = shape, max(min(self.sample, shape[0]), self.inducing + self.levels)
        if self.inducing and solver._is_dual(n, q, m):
            raise ValueError(
                'Inducing rows need the primal form. Pass solver="primal", or inducing=False.'
            )
        size, cells = min(self.units or held, held), min(self.cells, n * q)
        kept = cells * q * size or q * size**2
        working = (
            (2 + self.terms) * size**2 + 3 * kept + 4 * cells**2 + held * (4 * q * m + 3 * inputs)
        )
        working += 6 * min(m, n * q) ** 2
        remedy = "Fit fewer rows. Inducing rows need less, but their variances are not REML's."
        if self.inducing:
            remedy = "Use fewer inducing rows, categories or neurons."
        device.require_memory(
            (working + (self.members - 1) * (kept + q * size * m)) * itemsize,
            f"A kernel on {size:,} rows{f' of {q} correlated outputs' * bool(cells)}, beside "
            f"{m:,} parameters,",
            "Use fewer outputs, or rank=0 for independent ones." if cells else remedy,
        )
        return working * itemsize
