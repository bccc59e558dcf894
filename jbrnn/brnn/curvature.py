"""What the loop asks of a matrix form.

S = W^(1/2) J is the Jacobian in units of the noise, e the residuals in the same units, and A
the prior's diagonal precision. F's gradient is A theta - S'e, and its Gauss-Newton Hessian is
H = S'S + A. The primal form works with m x m matrices and the dual with n x n; both are exact.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

from jax import Array

from jbrnn.brnn.likelihoods import Misfit
from jbrnn.core.jacobian import Jacobian
from jbrnn.core.rows import Rows


class Linear(NamedTuple):
    """The linear model of some rows at one theta."""

    jacobian: Jacobian  # S
    residuals: Array  # e
    misfit: Misfit


class Covariance(Protocol):
    """H^-1, the covariance of the Laplace posterior."""

    form: ClassVar[str]

    def variance(self, jacobian: Jacobian) -> Array:
        """j' H^-1 j for each row j."""

    def row_width(self) -> int:
        """About how many numbers `variance` works with for each row."""


class Posterior(NamedTuple):
    """What follows from factorizing H. It is NaN where that failed."""

    covariance: Covariance
    effective: Array  # (m,): added up over a prior group, that group's gamma.
    log_det: Array  # log|H| - log|A|


class Curvature(Protocol):
    """The linear model of all rows at one theta."""

    @property
    def misfit(self) -> Misfit: ...

    @property
    def score(self) -> Array:
        """S'e."""

    def step(self, theta: Array, precision: Array, mu: Array) -> Array:
        """Solves (H + mu I) delta = S'e - A theta. It is NaN if the factorization fails."""

    def posterior(self, precision: Array) -> Posterior: ...


class Form(Protocol):
    """A way to gather the rows' linear models into a curvature."""

    def curvature(self, linearize: Callable[[Rows], Linear], rows: Rows) -> Curvature: ...
