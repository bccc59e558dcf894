"""Kernel terms: random effects, or layers of infinite width, beside a network or without one."""

from jbrnn.kernels.base import Kernel, Product, Sum
from jbrnn.kernels.effects import Factor, Given, Linear
from jbrnn.kernels.stationary import Gaussian, Laplace, Matern52, Piecewise

__all__ = [
    "Factor",
    "Gaussian",
    "Given",
    "Kernel",
    "Laplace",
    "Linear",
    "Matern52",
    "Piecewise",
    "Product",
    "Sum",
]
