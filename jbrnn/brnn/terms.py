"""What a fit's arguments say of its kernel terms, of the network beside them, and of their form."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from jbrnn.brnn.config import Config
from jbrnn.brnn.marginal import repeats
from jbrnn.core import checks
from jbrnn.core.checks import Table, Values
from jbrnn.kernels.automatic import MOST_LENGTHS, Automatic
from jbrnn.kernels.effects import Given, Linear
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods import Gaussian
from jbrnn.networks.building import architecture
from jbrnn.networks.constant import Constant
from jbrnn.networks.fixed import Fixed
from jbrnn.networks.network import Architecture

OTHER_INPUTS = "other inputs"
_MOST_SLOPES = 400  # Of the automatic network for one row: an epoch whitens that many columns.
_MOST_WIDE = 40_000  # Rows of an exact kernel that inducing rows could not stand for.
_MOST_TRAITS, _FACTORS = 8, 4  # Covariances between more traits have this many common factors.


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


def form(
    config: Config,
    terms: Terms,
    table: Table,
    host: tuple[np.ndarray, np.ndarray, Values | None] | None,
    inducing: int | bool | str,
    rank: int | str,
) -> tuple[Config, Terms]:
    """Exact or with inducing rows, and with correlated outputs or independent ones.

    `host` is x, which rows count and the observed cells, if the host has them.
    """
    n, q, units, cells = table.length, config.network.outputs, 0, 0
    if host is not None and not terms.automatic:
        observed = host[2] if isinstance(host[2], np.ndarray) else None
        units, cells = repeats.count(host[0], terms.columns(table.inputs), host[1], observed)
    sample, count = _sizes(inducing, n, units or n, table.inputs, terms, config)
    is_possible = q > 1 and config.likelihood == Gaussian() and not (count or terms.automatic)
    is_possible &= table.noise is None
    if isinstance(rank, str):
        checks.choice("rank, if it is not a number,", rank, ("auto",))
        rank = (q if q <= _MOST_TRAITS else _FACTORS) * is_possible
    elif checks.whole_number("rank", rank, least=0, most=q) and not is_possible:
        raise ValueError(
            "Covariances between outputs need several numbers with normal noise that is learned, "
            "and exact kernel terms of your own choice. Pass inducing=False for those, or leave "
            "out rank."
        )
    rank = int(rank)
    terms = dataclasses.replace(terms, rank=rank, correlations=terms.correlations if rank else None)
    is_dense = rank and (config.has_gaps or not terms.is_one_matrix)
    cells = min(cells or n * q, (units or n) * q) if is_dense else 0
    sizes = {"sample": sample, "inducing": count, "units": 0 if count else units, "cells": cells}
    return dataclasses.replace(config, **sizes), terms  # type: ignore[arg-type]


def _sizes(
    inducing: int | bool | str, rows: int, units: int, inputs: int, terms: Terms, config: Config
) -> tuple[int, int]:
    """How many rows the kernel is learned on, and how many are inducing rows, or 0 if it is exact.

    The defaults keep a fit to some seconds on a CPU. Each output factorizes a matrix of its own,
    and in every round unless the noise is normal.
    """
    if isinstance(inducing, str) or inducing is True:
        checks.choice("inducing, if it is not a number or False,", inducing, ("auto",))
    unit = round(512 * min(1, 8 / config.network.outputs) ** (1 / 3))
    exact, sample = (3 * unit, 2 * unit) if terms.automatic else (10 * unit, 4 * unit)
    ranks = [len(k.columns or range(inputs)) for k in terms.factors if isinstance(k, Linear)]
    ranks += [k.matrix.shape[-1] for k in terms.factors if isinstance(k, Given)]
    if max(ranks, default=0) > sample and not terms.automatic:
        exact = _MOST_WIDE
    if inducing is False or (inducing == "auto" and units <= exact):
        return rows, 0
    default = sample + unit if terms.automatic and config.likelihood == Gaussian() else sample
    count = default if isinstance(inducing, str) else checks.whole_number("inducing", inducing)
    return min(rows, sample), min(rows, count)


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
