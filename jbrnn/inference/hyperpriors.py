"""The priors on the latent term's variances and lengths.

The logarithms have normal priors. Each column's log length scatters about the mean over its
kernel's columns, which pools what few rows say of them. A `Given` term may also have an exponential
prior on its fraction of all variance.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.kernels.effects import Given
from jbrnn.kernels.stationary import Stationary
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods.base import Likelihood

_LENGTHS = 3.0  # The precision of each column's log length about its kernel's common one.
_FOR_CLASSES = 2.0  # Times that: a row's class says less about the lengths than a number does.


@dataclasses.dataclass(frozen=True)
class Hyperprior:
    """What a policy adds to those priors.

    Attributes:
        variances: The precision of each log variance about its start.
        common_lengths: That of a kernel's mean log length about its start.
        shares_lengths: Whether a later kernel's lengths are the first's times factors of their own.
    """

    variances: float = 0.0
    common_lengths: float = 0.0
    shares_lengths: bool = False

    def of_parameters(self, terms: Terms, likelihood: Likelihood) -> tuple[np.ndarray, np.ndarray]:
        """Returns the log parameters' precisions about 0 and about their start, both (d, d)."""
        size = terms.parameter_count
        about_zero = np.zeros((size, size))
        about_start = np.zeros((size, size))
        first_lengths = None
        end = 0
        for kernel in terms.multiplicands:
            count = kernel.parameter_count()
            end += count
            if not isinstance(kernel, Stationary):
                continue
            lengths = np.eye(size)[end - count : end]  # It picks this kernel's parameters.
            about_start += self.common_lengths * np.outer(*[lengths.mean(axis=0)] * 2)
            if not jnp.ndim(kernel.length):
                continue
            if first_lengths is None:
                first_lengths = lengths
            elif self.shares_lengths:
                lengths = lengths - first_lengths
            deviations = lengths - lengths.mean(axis=0)
            about_zero += _LENGTHS * deviations.T @ deviations
        if likelihood.is_separable:
            about_zero *= _FOR_CLASSES
        return about_zero, about_start


def exponential_rates(terms: Terms) -> Array:
    """Returns the rate of each term's prior on its fraction of all variance, or 0 for none."""
    rates = [kernel.prior_rate if isinstance(kernel, Given) else None for kernel in terms.kernels]
    dtype = terms.variances.dtype
    return jnp.stack([jnp.asarray(0 if rate is None else rate, dtype) for rate in rates])
