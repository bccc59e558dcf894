"""The likelihoods that `fit` takes: how the targets scatter about the network's outputs."""

from jbrnn.brnn.likelihoods.classes import Bernoulli, Categorical, Ordinal
from jbrnn.brnn.likelihoods.numbers import Gaussian, StudentT

__all__ = ["Bernoulli", "Categorical", "Gaussian", "Ordinal", "StudentT"]
