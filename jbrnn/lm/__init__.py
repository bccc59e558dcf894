"""Levenberg-Marquardt, from parts that can each be replaced. docs/extending.md shows how."""

from jbrnn.core.rows import Rows
from jbrnn.lm.acceleration import Geodesic
from jbrnn.lm.covariance import Covariance
from jbrnn.lm.damping import Damping, Eager, Marquardt, Nielsen, Scaled, Trial
from jbrnn.lm.iteration import Method, State, init, minimize, step
from jbrnn.lm.linearization import Inverse, Linearization
from jbrnn.lm.problem import Problem
from jbrnn.lm.residuals import Loss
from jbrnn.lm.solvers import QR, Dual, Iterative, Primal, Solver
from jbrnn.lm.stopping import Info, Stopping, Tolerance

__all__ = [
    "QR",
    "Covariance",
    "Damping",
    "Dual",
    "Eager",
    "Geodesic",
    "Info",
    "Inverse",
    "Iterative",
    "Linearization",
    "Loss",
    "Marquardt",
    "Method",
    "Nielsen",
    "Primal",
    "Problem",
    "Rows",
    "Scaled",
    "Solver",
    "State",
    "Stopping",
    "Tolerance",
    "Trial",
    "init",
    "minimize",
    "step",
]
