"""The priors on a model's variances and lengths."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.kernels.stationary import Stationary
from jbrnn.kernels.terms import Terms

_LENGTHS = 3.0  # The precision of each column's log length about its kernel's common one.
_FOR_CLASSES = 2.0  # Times that: a row's class says less about the lengths than a number does.
_COMMON, _VARIANCES = 1.0, 0.1  # About their starting values, in the automatic model alone.


def rates(terms: Terms) -> Array:
    """Of each term's exponential prior on its share of all variance, or 0 for none."""
    each = (getattr(kernel, "_rate", None) for kernel in terms.kernels)
    return jnp.stack([jnp.asarray(0 if a is None else a, terms.scales.dtype) for a in each])


def precisions(terms: Terms, noises: int, *, classes: bool) -> tuple[np.ndarray, np.ndarray]:
    """The precision of the logs, and then of some noise variances, about 0, and about their start.

    In the automatic model, a later kernel's lengths are the first's times factors of their own.
    """
    start, size = terms.scales.size, terms.scales.size + sum(k._size() for k in terms.kernels)
    about_zero, about_start = np.zeros((2, size + noises, size + noises))
    variances = np.r_[:start, size : size + noises]
    about_start[variances, variances] = _VARIANCES * terms.automatic
    first = None
    for factor in terms.factors:
        own, start = slice(start, start + (d := factor._size())), start + d
        if not isinstance(factor, Stationary):
            continue
        about_start[own, own] = _COMMON / d**2
        if jnp.ndim(factor.length):
            signs = [(own, 1), *([(first, -1)] if first and terms.are_calibrated else [])]
            for (a, s), (b, t) in ((one, other) for one in signs for other in signs):
                about_zero[a, b] += s * t * (np.eye(d) - 1 / d)
            first = first or own
    about_zero *= _LENGTHS * (_FOR_CLASSES if classes else 1)
    return about_zero, about_start * terms.are_calibrated
