"""The priors on the latent term's variances and lengths.

The logarithms have normal priors. Each column's log length scatters about the mean over its
kernel's columns, which pools what few rows say of them. A `Given` term may also have an exponential
prior on its fraction of all variance, and any field of a kernel may declare a normal prior.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.kernels.effects import Given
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
        """Returns the parameters' precisions about 0 and about their start, both (d, d)."""
        size = terms.parameter_count
        about_zero = np.zeros((size, size))
        about_start = np.zeros((size, size))
        first_lengths = None
        end = 0
        for kernel in terms.multiplicands:
            start = end
            end += kernel.parameter_count()
            if kernel.learned_lengths is None:
                continue
            # This picks the kernel's lengths from all parameters.
            lengths = np.eye(size)[start : start + jnp.size(kernel.learned_lengths)]
            about_start += self.common_lengths * np.outer(*[lengths.mean(axis=0)] * 2)
            if not jnp.ndim(kernel.learned_lengths):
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


class FieldPriors(NamedTuple):
    """The priors that the kernels' fields declare, on the parameters or on the bulk, all (d,).

    Each is normal in a deviation: the value of a signed field, or the change of a logarithm.

    Attributes:
        precisions: Those of the deviations, with 0 for no prior.
        is_signed: 1 or 0.
    """

    start: Array
    precisions: Array
    is_signed: Array

    @classmethod
    def of(cls, terms: Terms, *, bulk: bool = False) -> "FieldPriors":
        start = terms.flat_parameters(bulk=bulk)
        precisions = [start[:0]]
        is_signed = [start[:0]]
        for value, declaration in terms.learned_leaves(bulk=bulk):
            precision = 0 if declaration.prior_sd is None else declaration.prior_sd**-2.0
            precisions.append(jnp.full(value.size, precision, start.dtype))
            is_signed.append(jnp.full(value.size, not declaration.is_positive, start.dtype))
        return cls(start, jnp.concatenate(precisions), jnp.concatenate(is_signed))

    def gradient(self, parameters: Array) -> Array:
        """Returns that of minus the log prior."""
        signed = self.is_signed * parameters
        deviations = jnp.where(self.is_signed > 0, jnp.sinh(signed), parameters - self.start)
        return self.precisions * deviations * jnp.cosh(signed)

    def precision(self, parameters: Array) -> Array:
        """Returns its Gauss-Newton curvature, which is diagonal."""
        return self.precisions * jnp.cosh(self.is_signed * parameters) ** 2


def declared(terms: Terms) -> FieldPriors | None:
    """Returns the priors that fields declare on the parameters, unless none does."""
    if all(leaf.declaration.prior_sd is None for leaf in terms.learned_leaves()):
        return None
    return FieldPriors.of(terms)


def exponential_rates(terms: Terms) -> Array:
    """Returns the rate of each term's prior on its fraction of all variance, or 0 for none."""
    rates = [kernel.prior_rate if isinstance(kernel, Given) else None for kernel in terms.kernels]
    dtype = terms.variances.dtype
    return jnp.stack([jnp.asarray(0 if rate is None else rate, dtype) for rate in rates])
