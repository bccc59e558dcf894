"""What a fit's arguments say of its kernel terms, and of the network beside them."""

from collections.abc import Collection
from typing import Any

from jbrnn.core import checks
from jbrnn.kernels.automatic import MOST_LENGTHS, Automatic
from jbrnn.kernels.terms import Terms
from jbrnn.networks.building import architecture
from jbrnn.networks.constant import Constant
from jbrnn.networks.fixed import Fixed
from jbrnn.networks.network import Architecture

OTHER_INPUTS = "other inputs"
_MOST_SLOPES = 400  # Of the automatic network for one row: an epoch whitens that many columns.


def parse(
    kernel: Any,
    shape: tuple[int, int, int],
    columns: checks.Names,
    built_in: dict[str, Any],
    fixed: tuple[int, ...],
    exposure: int | None,
) -> tuple[Terms | None, Architecture]:
    """The terms and the network for (rows, inputs, outputs). `built_in` describes the network."""
    if kernel is None and not fixed:
        return None, architecture(shape, columns, **built_in, spare=exposure is not None)
    if isinstance(kernel, str):
        checks.choice("A kernel that is no jbrnn.kernels.Kernel", kernel, ("auto",))
        kernel = Automatic()
    terms: Terms | None
    idle = (*fixed, *([] if exposure is None else [exposure]))  # In no term and no network.
    if isinstance(kernel, Automatic):
        terms, apart = kernel.terms(*shape[:2], idle), kernel.columns_apart
    else:
        terms = None if kernel is None else Terms.of(kernel, shape[1], columns, idle)
        apart = set(terms.codes if terms else ())
    network = _network(shape, columns, built_in, {*apart, *idle}, terms)
    return terms, Fixed(network, fixed) if fixed else network


def _network(
    shape: tuple[int, int, int],
    columns: checks.Names,
    built_in: dict[str, Any],
    apart: Collection[int],
    terms: Terms | None,
) -> Architecture:
    rest, outputs = [j for j in range(shape[1]) if j not in apart], shape[2]
    is_described = any(built_in[name] is not None for name in ("neurons", "groups", "network"))
    automatic = bool(terms and terms.automatic)
    if not is_described and (terms or not rest):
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
