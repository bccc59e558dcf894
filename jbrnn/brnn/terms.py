"""What a fit's arguments say of its kernel terms, of the network beside them, and of their form."""

from collections.abc import Collection
from typing import Any

from jbrnn.core import checks
from jbrnn.kernels.automatic import MOST_LENGTHS, Automatic
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods import Gaussian, Likelihood
from jbrnn.networks.building import architecture
from jbrnn.networks.constant import Constant
from jbrnn.networks.network import Architecture

OTHER_INPUTS = "other inputs"
_MOST_SLOPES = 400  # Of the automatic network for one row: an epoch whitens that many columns.


def parse(
    kernel: Any, shape: tuple[int, int, int], columns: checks.Names, built_in: dict[str, Any]
) -> tuple[Terms | None, Architecture]:
    """The terms and the network for (rows, inputs, outputs). `built_in` describes the network."""
    if kernel is None:
        return None, architecture(shape, columns, **built_in)
    if isinstance(kernel, str):
        checks.choice("A kernel that is no jbrnn.kernels.Kernel", kernel, ("auto",))
        kernel = Automatic()
    if isinstance(kernel, Automatic):
        terms, apart = kernel.terms(*shape[:2]), kernel.columns_apart
    else:
        terms = Terms.of(kernel, shape[1], columns)
        apart = set(terms.codes)
    return terms, _network(shape, columns, built_in, apart, automatic=terms.automatic)


def sizes(
    inducing: int | bool | str, rows: int, outputs: int, terms: Terms, likelihood: Likelihood
) -> tuple[int, int]:
    """How many rows the kernel is learned on, and how many are inducing rows, or 0 if it is exact.

    The defaults keep a fit to some seconds on a CPU. Each output factorizes a matrix of its own,
    and in every round unless the noise is normal.
    """
    if isinstance(inducing, str) or inducing is True:
        checks.choice("inducing, if it is not a number or False,", inducing, ("auto",))
    unit = round(512 * min(1, 8 / outputs) ** (1 / 3))
    exact, sample = (3 * unit, 2 * unit) if terms.automatic else (10 * unit, 4 * unit)
    if inducing is False or (inducing == "auto" and rows <= exact):
        return rows, 0
    default = sample + unit if terms.automatic and likelihood == Gaussian() else sample
    count = default if isinstance(inducing, str) else checks.whole_number("inducing", inducing)
    return min(rows, sample), min(rows, count)


def _network(
    shape: tuple[int, int, int],
    columns: checks.Names,
    built_in: dict[str, Any],
    apart: Collection[int],
    *,
    automatic: bool,
) -> Architecture:
    rest, outputs = [j for j in range(shape[1]) if j not in apart], shape[2]
    if all(built_in[name] is None for name in ("neurons", "groups", "network")):
        if built_in["activation"] is not None and not automatic:
            raise ValueError("Beside kernel terms, a network needs its neurons too.")
        if not automatic or not 0 < len(rest) <= MOST_LENGTHS:
            return Constant(outputs)
        neurons = min(16, max(2, _MOST_SLOPES // (outputs * (len(rest) + outputs + 1))))
        built_in = built_in | {"neurons": neurons, "activation": built_in["activation"] or "gelu"}
    if apart and built_in["groups"] is None and built_in["network"] is None:
        if not rest:
            raise ValueError("x has no column left for a network. Leave out neurons.")
        built_in = built_in | {"groups": {OTHER_INPUTS: rest}}
    return architecture(shape, columns, **built_in, spare=True)
