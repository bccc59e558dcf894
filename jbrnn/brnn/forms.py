"""Which form a fit with kernel terms takes: exact or on inducing rows, correlated or independent.

A mixed model is always exact unless the user asks for inducing rows, since its variances are meant
to be REML estimates. Whatever cannot be fitted as it was asked for is refused.
"""

import dataclasses
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jbrnn.brnn.config import Config
from jbrnn.brnn.marginal import levels, repeats
from jbrnn.core import checks, rows
from jbrnn.core.checks import Table, Values
from jbrnn.core.rows import Rows
from jbrnn.kernels.effects import Factor, Given, Linear
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods import Gaussian
from jbrnn.networks import fixed

Host: TypeAlias = tuple[np.ndarray, np.ndarray, Values | None]  # x, the rows that count, the cells.

_UNIT = 512  # Of rows. All default sizes are multiples of it.
_MOST_TRAITS = 8  # Covariances between more traits than this have common factors,
_FACTORS = 4  # and this many of them.


class _Sizes(NamedTuple):
    """The defaults, which keep a fit to some seconds on a CPU.

    Attributes:
        exact: The most distinct rows of an exact kernel.
        sample: How many rows the kernel is learned on beyond that.
        inducing: How many inducing rows there then are.
    """

    exact: int
    sample: int
    inducing: int

    @classmethod
    def of(cls, config: Config, terms: Terms) -> "_Sizes":
        """Each output factorizes a matrix of its own, and in every round unless it is normal."""
        unit = round(_UNIT * min(1, 8 / config.network.outputs) ** (1 / 3))
        if not terms.automatic:
            return cls(10 * unit, 4 * unit, 4 * unit)
        inducing = 3 * unit if config.likelihood == Gaussian() else 2 * unit
        return cls(3 * unit + levels.count(terms), 2 * unit, inducing)


def needs_distinct_rows(config: Config, terms: Terms, table: Table) -> bool:
    """Returns whether the form depends on how many of the rows differ, which the host counts."""
    return not terms.automatic and table.length > _Sizes.of(config, terms).exact


def choose(
    config: Config,
    terms: Terms,
    table: Table,
    host: Host | None,
    inducing: int | bool | str,
    rank: int | str,
) -> tuple[Config, Terms]:
    """Returns the configuration and the terms of the form that `inducing` and `rank` ask for."""
    n, outputs = table.length, config.network.outputs
    units = cells = 0
    if host is not None and not terms.automatic:
        observed = host[2] if isinstance(host[2], np.ndarray) else None
        units, cells = repeats.count(host[0], terms.columns(table.inputs), host[1], observed)
    count = _inducing_rows(config, terms, table, inducing, units or n, is_counted=host is not None)
    if count and host is not None:
        _require_all_levels(terms, *host[:2], count)
    rank = _rank(config, terms, table, rank, is_exact=not count)
    terms = dataclasses.replace(terms, rank=rank, correlations=terms.correlations if rank else None)
    if count:
        sample = min(n, _Sizes.of(config, terms).sample)
        sizes = {"sample": sample, "inducing": count, "levels": levels.count(terms)}
    elif rank and (config.has_gaps or not terms.is_one_matrix):
        cells = min(cells or n * outputs, (units or n) * outputs)
        sizes = {"sample": n, "units": units, "cells": cells}
    else:
        sizes = {"sample": n, "units": units}
    return dataclasses.replace(config, terms=len(terms.kernels), **sizes), terms  # type: ignore[arg-type]


def _inducing_rows(
    config: Config,
    terms: Terms,
    table: Table,
    inducing: int | bool | str,
    distinct: int,
    *,
    is_counted: bool,
) -> int:
    """Returns how many inducing rows there are, or 0 for the exact kernel."""
    if inducing is False:
        return 0
    if not isinstance(inducing, str) and inducing is not True:
        return min(table.length, checks.whole_number("inducing", inducing))
    checks.choice("inducing, if it is not a number or False,", inducing, ("auto",))
    sizes = _Sizes.of(config, terms)
    if distinct <= sizes.exact or _is_wide(terms, table, sizes):
        return 0
    if not (is_counted or terms.automatic):
        raise ValueError(
            f"Beyond {sizes.exact:,} rows the form of these kernel terms depends on how many rows "
            "differ, which cannot be counted under a transform or on split rows. Pass "
            f"inducing=False for the exact kernel, or inducing={sizes.inducing} to approximate it."
        )
    return 0 if _is_mixed(config, terms) else min(table.length, sizes.inducing)


def _is_wide(terms: Terms, table: Table, sizes: _Sizes) -> bool:
    """Returns whether a term of the user's has more directions than inducing rows could span."""
    ranks = [len(k.columns or range(table.inputs)) for k in terms.factors if isinstance(k, Linear)]
    ranks += [k.matrix.shape[-1] for k in terms.factors if isinstance(k, Given)]
    return not terms.automatic and max(ranks, default=0) > sizes.inducing


def _is_mixed(config: Config, terms: Terms) -> bool:
    """Returns whether the model has fixed or random effects, or several variances and no length.

    Inducing rows span a single narrow `Linear` term, whose variance is then learned from all rows.
    """
    if terms.automatic:
        return False
    has_only_variances = all(isinstance(kernel, Linear) for kernel in terms.factors)
    has_several = len(terms.factors) > 1 and has_only_variances
    return bool(terms.codes or fixed.columns_of(config.network) or has_several)


def _require_all_levels(terms: Terms, x: np.ndarray, counted: np.ndarray, count: int) -> None:
    """Refuses inducing rows that would leave a level of a `Factor` without an effect."""
    factors = [factor for factor in terms.factors if isinstance(factor, Factor)]
    if not factors:
        return
    with jax.ensure_compile_time_eval():
        numbered = Rows(np.arange(len(x)), None, counted.astype(np.float32))  # type: ignore[arg-type]
        chosen = jax.device_get(rows.sample(jax.device_put(numbered), count).x)
    for factor in factors:
        codes = x[:, np.array(factor.columns)]
        present = len(np.unique(codes[counted], axis=0))
        missing = present - len(np.unique(codes[chosen[counted[chosen]]], axis=0))
        if missing:
            raise ValueError(
                f"{missing:,} of a factor's {present:,} levels are in none of the {count:,} "
                "inducing rows, and would get no effect. Use the exact kernel, or more of them."
            )


def _rank(config: Config, terms: Terms, table: Table, rank: int | str, *, is_exact: bool) -> int:
    """Returns the rank of the covariances between the outputs, or 0 for independent ones."""
    outputs = config.network.outputs
    if isinstance(rank, str):
        checks.choice("rank, if it is not a number,", rank, ("auto",))
        if terms.automatic or table.outputs == 1:
            return 0
        rank = outputs if outputs <= _MOST_TRAITS else _FACTORS
    if not checks.whole_number("rank", rank, least=0, most=outputs):
        return 0
    if terms.automatic or table.outputs == 1:
        need = "several columns in y, and kernel terms of your own choice"
    elif config.likelihood != Gaussian() or table.noise is not None:
        need = "normal noise that is learned"
    elif not is_exact:
        need = "the exact kernel, which inducing=False (--inducing all) gives"
    else:
        return int(rank)
    raise ValueError(
        f"Covariances between outputs need {need}. For independent outputs, pass rank=0 (--rank 0)."
    )
