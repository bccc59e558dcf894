"""When a fit takes the sparse form, and whether that is exact. This is a part of `plan.py`."""

import numpy as np

from jbrnn.brnn.data import HostRows
from jbrnn.brnn.request import Arguments
from jbrnn.core import padding
from jbrnn.kernels.effects import Factor
from jbrnn.kernels.groupings import Residuals
from jbrnn.kernels.terms import Terms
from jbrnn.latent import sparse_analysis, sparse_terms
from jbrnn.latent.sparse import Sparse
from jbrnn.networks import fixed

MOST_DENSE_ROWS = 1024  # Up to so many distinct rows, `Factor` terms are as quick as a matrix.

_FLAT_FOR_SITES = 2e-3  # A level whose classes or counts are all alike has no finite effect.


def is_needed(terms: Terms) -> bool:
    """Returns whether no other form can hold these terms."""
    return bool(terms.absorbed) or any(isinstance(kernel, Residuals) for kernel in terms.kernels)


def is_best(terms: Terms, host: HostRows | None) -> bool:
    """Returns whether the sparse form can serve, and is better than a dense one."""
    if host is None or not sparse_terms.are_sparse(terms):
        return False
    if terms.absorbed or not all(isinstance(kernel, Factor) for kernel in terms.kernels):
        return True
    return _distinct(terms, host) > MOST_DENSE_ROWS


def planned(form: Sparse, arguments: Arguments, host: HostRows | None) -> Sparse:
    """Returns the form with its layout and any pattern, or refuses what it cannot fit."""
    terms = arguments.terms
    spec = arguments.spec
    assert terms is not None
    if not sparse_terms.are_sparse(terms):
        raise ValueError(
            "The sparse form takes only Related terms, and Factor terms of one column each. "
            "Leave out form."
        )
    if host is None:
        raise ValueError(
            "The sparse form looks at the levels on the host, so it needs x and the weights "
            "outside any transform, and not split. Pass them as NumPy arrays."
        )
    x = _analysed(terms, host).astype(arguments.table.dtype, copy=False)
    form = form.replace(layout=sparse_analysis.layout_of(terms, x))
    if all(isinstance(kernel, Factor) for kernel in terms.kernels):
        form = form.replace(distinct=_distinct(terms, host))
    if not spec.likelihood.has_additive_noise:
        form = form.replace(flat_precision=_FLAT_FOR_SITES)

    obstacle = _obstacle_to_draws(arguments)
    if form.exact is False:
        if obstacle is not None:
            raise ValueError(f"Monte Carlo traces cannot serve {obstacle}. Allow the exact form.")
        return form
    outputs = spec.mean_function.outputs
    must_be_exact = bool(form.exact or obstacle)
    pattern = sparse_analysis.pattern_of(terms, form.layout, x, outputs, at_any_cost=must_be_exact)
    if pattern is None and must_be_exact:
        remedy = "Allow Monte Carlo traces."
        if obstacle is not None:
            remedy = f"Monte Carlo traces cannot serve {obstacle}. Use fewer levels or records."
        raise ValueError(
            f"The equations for {form.layout.nodes * outputs:,} effects fill in too much for an "
            f"exact solution on this device. {remedy}"
        )
    return form.replace(pattern=pattern, exact=pattern is not None)


def _obstacle_to_draws(arguments: Arguments) -> str | None:
    """Returns what Monte Carlo traces cannot be used for in this fit, if there is anything."""
    spec = arguments.spec
    if not spec.likelihood.has_normal_noise:
        return f"a {spec.likelihood} likelihood"
    if fixed.has_network(spec.mean_function):
        return "a network beside the random effects"
    if arguments.validation is not None:
        return "validation rows"
    return None


def _analysed(terms: Terms, host: HostRows) -> np.ndarray:
    """Returns the rows with levels. Those of weight 0 count too, so that folds share a pattern."""
    has_levels = np.isfinite(host.x[:, np.array(terms.codes)]).all(axis=1)
    return host.x if has_levels.all() else host.x[has_levels]


def _distinct(terms: Terms, host: HostRows) -> int:
    """Returns at least the number of distinct rows."""
    x = _analysed(terms, host)[:, np.array(terms.codes)]
    labels = np.zeros(len(x), np.int64)
    for column in x.T:
        levels, codes = np.unique(column, return_inverse=True)
        _, labels = np.unique(labels * len(levels) + codes, return_inverse=True)
    return padding.rounded_up(int(labels.max(initial=0)) + 1)
