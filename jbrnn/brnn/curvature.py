"""What the loop asks of a matrix form.

S = W^(1/2) J is the Jacobian in units of the noise, e the residuals in the same units, and A
the prior's diagonal precision. F's gradient is A theta - S'e, and its Gauss-Newton Hessian is
H = S'S + A. The primal form works with m x m matrices and the dual with n q x n q; both are exact.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

from jax import Array

from jbrnn.brnn.likelihoods.base import Cuts, Misfit
from jbrnn.core.jacobian import Jacobian
from jbrnn.core.rows import Rows


class Linear(NamedTuple):
    """The linear model of some rows at one theta."""

    jacobian: Jacobian  # S
    sides: Array  # (n, q, 1 + r): e, then a column for each of the likelihood's cuts.
    misfit: Misfit
    cuts: Cuts


class Covariance(Protocol):
    """H^-1, the covariance of the Laplace posterior."""

    form: ClassVar[str]

    def of_outputs(self, jacobian: Jacobian) -> Array:
        """J H^-1 J' for each row, (n, q, q)."""

    def times(self, vector: Array) -> Array:
        """H^-1 vector."""

    def draw(self, key: Array) -> Array:
        """A normal vector of mean 0 with this covariance."""

    def row_width(self) -> int:
        """About how many numbers `of_outputs` works with for each row and output."""


class Posterior(NamedTuple):
    """What follows from factorizing H. It is NaN where that failed."""

    covariance: Covariance
    effective: Array  # (m,): added up over a prior group, that group's gamma.
    by_output: Array  # Each output's share of gamma if it has its own beta, and else the whole.
    log_det: Array  # log|H| - log|A|


class Curvature(Protocol):
    """The linear model of all rows at one theta."""

    @property
    def misfit(self) -> Misfit: ...

    @property
    def cuts(self) -> Cuts: ...

    @property
    def scores(self) -> Array:
        """S' times each side, (1 + r, m). The first is S'e."""

    def solve(self, pulls: Array, damped: Array) -> Array:
        """(S'S + diag(damped))^-1 (scores - pulls), by row. NaN if the factorization fails."""

    def posterior(self, precision: Array) -> Posterior: ...


class Form(Protocol):
    """A way to gather the rows' linear models into a curvature."""

    def curvature(self, linearize: Callable[[Rows], Linear], rows: Rows) -> Curvature: ...

    def exact(self) -> "Form":
        """The same form, without any saving that costs precision."""
