"""What `least_squares` returns."""

from typing import NamedTuple

from jax import Array

from jbrnn.core import trees
from jbrnn.core.trees import PyTree, pytree


class History(NamedTuple):
    """One entry for each step up to the limit, (steps,). Those after the last step repeat it.

    Attributes:
        cost, mu: Their values after the step.
        trials: How many damped steps it tried.
    """

    cost: Array
    mu: Array
    trials: Array


@pytree
class Solution:
    """What `least_squares` found, as a pytree.

    Attributes:
        params: The minimum, like the start. It has derivatives in `args` and in `rows`.
        cost: Half the sum of the squared residuals over any `noise`, or the robust loss of those.
        status: Why it stopped: an int32 that equals a `jbrnn.Status`.
        steps: How many steps ran.
        history: `cost`, `mu` and `trials`, by step.
        stderr: The standard errors, like `params`. They are infinite without more residuals than
            parameters, and None with the iterative solver.
        covariance: That of the parameters without an index, in the order of `ravel_pytree`, or
            else None.
        residuals: What the function gives at the minimum, with a first axis for any rows. For a
            dict of functions it is a dict of those.
        noise: The variances that were given or learned, in the structure of `residuals`, or None.
    """

    params: PyTree
    cost: Array
    status: Array
    steps: Array
    history: History
    stderr: PyTree
    covariance: Array | None
    residuals: PyTree = None
    noise: PyTree = None

    def __repr__(self) -> str:
        return f"Solution({trees.shown(self, 'status', 'steps', 'cost')})"
