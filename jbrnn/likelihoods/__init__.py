"""The likelihoods that `fit` takes: how the targets scatter about the network's outputs."""

from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.classes import Bernoulli, Categorical, Ordinal
from jbrnn.likelihoods.continuous import Gaussian, StudentT
from jbrnn.likelihoods.counts import NegativeBinomial, Poisson
from jbrnn.likelihoods.heteroscedastic import Heteroscedastic
from jbrnn.likelihoods.noise import Noise

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "NegativeBinomial",
    "Noise",
    "Ordinal",
    "Poisson",
    "StudentT",
]
