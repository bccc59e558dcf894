"""What the automatic model does to its posterior, so that its intervals hold.

All variances are multiplied by one factor. A row's are then multiplied by exp(g(x)) besides, where
g is a sum of smooth steps in the inputs and in the prediction. `auto/` learns both.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import pytree, static

_KNOTS = -1.0, 0.0, 1.0  # Where the steps lie, in standard deviations of their input.


@pytree
class VarianceProfile:
    """The function g, for each output.

    Attributes:
        inputs: Standardises the `columns` of scaled rows.
        means: Standardises the predictions, (q,).
        heights: Those of the steps in the columns and then in the prediction, (q, steps).
        constant: (q,)
        known: The function's largest variance among the rows that g was learned on, (q,). They say
            nothing of more than that.
    """

    inputs: Scaling
    means: Scaling
    heights: Array
    constant: Array
    known: Array
    columns: tuple[int, ...] = static()

    def __call__(self, x: Array, mean: Array) -> Array:
        """Returns exp(g), (n, q), for scaled rows and their predictions, (n, q)."""
        logs = jnp.einsum("qnk,qk->nq", self.steps(x, mean), self.heights)
        return jnp.exp(logs + self.constant[None])

    def of_function(self, factor: Array, variance: Array) -> Array:
        """Returns the function's variances, (n, q), after a factor that this profile has given."""
        within = jnp.minimum(variance, self.known[None])
        return factor * within + jnp.maximum(factor, 1) * (variance - within)

    def steps(self, x: Array, mean: Array) -> Array:
        """Returns each output's features, (q, n, steps)."""
        inputs = self.inputs.apply(x[:, np.array(self.columns, int)])
        with_prediction = jax.vmap(lambda column: jnp.column_stack([inputs, column]), 1)
        values = with_prediction(self.means.apply(mean))
        return jnp.concatenate([jax.nn.sigmoid(2 * (values - knot)) for knot in _KNOTS], axis=2)


@pytree
class Calibration:
    """The calibration of a model whose terms the library has chosen.

    Attributes:
        inflation: What multiplies the variances of numbers. It is like beta.
        sharpness: What multiplies the means of the outputs of classes. It is like beta too.
        fitted_beta: The fit's own, before any of this.
        weight_scale: What the rows' weights were multiplied by.
        beside_effects: Whether the model has random effects too, and so is a mixed model.
    """

    inflation: Array
    sharpness: Array
    fitted_beta: Array
    weight_scale: Array
    profile: VarianceProfile | None = None
    beside_effects: bool = static(default=False)
