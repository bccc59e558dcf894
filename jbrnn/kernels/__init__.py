"""Kernel terms: random effects, or layers of infinite width, beside a network or without one."""

from jbrnn.kernels.base import Kernel, Product, Sum
from jbrnn.kernels.deep import Deep
from jbrnn.kernels.effects import Factor, Given, Linear
from jbrnn.kernels.fields import field
from jbrnn.kernels.groupings import Related
from jbrnn.kernels.periodic import Periodic
from jbrnn.kernels.stationary import (
    Gaussian,
    Laplace,
    Matern32,
    Matern52,
    Piecewise,
    RationalQuadratic,
)

__all__ = [
    "Deep",
    "Factor",
    "Gaussian",
    "Given",
    "Kernel",
    "Laplace",
    "Linear",
    "Matern32",
    "Matern52",
    "Periodic",
    "Piecewise",
    "Product",
    "RationalQuadratic",
    "Related",
    "Sum",
    "field",
]
