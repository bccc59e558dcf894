"""The likelihoods that `fit` takes: how the targets scatter about the network's outputs."""

from jbrnn.likelihoods.base import Likelihood, Noise
from jbrnn.likelihoods.classes import Bernoulli, Categorical, Ordinal
from jbrnn.likelihoods.continuous import Gaussian, StudentT

__all__ = ["Bernoulli", "Categorical", "Gaussian", "Likelihood", "Noise", "Ordinal", "StudentT"]
