"""The likelihoods that `fit` takes: how the targets scatter about the network's outputs."""

from jbrnn.likelihoods.base import Likelihood, Noise
from jbrnn.likelihoods.classes import Bernoulli, Categorical, Ordinal
from jbrnn.likelihoods.continuous import Gaussian, StudentT
from jbrnn.likelihoods.counts import NegativeBinomial, Poisson
from jbrnn.likelihoods.heteroscedastic import Heteroscedastic

# Those for numbers that the estimators and the command know by name.
BY_NAME: dict[str, Likelihood] = {
    "gaussian": Gaussian(),
    "poisson": Poisson(),
    "negative-binomial": NegativeBinomial(),
    "heteroscedastic": Heteroscedastic(),
}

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
