"""`predictive`: the distribution of y, or that of the function behind it."""

import dataclasses

import numpy as np

from jbrnn.brnn import data
from jbrnn.brnn.model import Model
from jbrnn.brnn.posterior import function, prediction
from jbrnn.brnn.posterior.distributions import Predictive
from jbrnn.core import checks, device
from jbrnn.core.checks import Data


@device.of_data
def predictive(model: Model, x: Data, *, noise: bool | Data = True) -> Predictive:
    """Predictions with their uncertainty, mixed over any members.

    Args:
        model, x: As in `predict`, with x of shape (n, p).
        noise: True adds the noise that the fit found, for the distribution of y. False gives that
            of the function, with `covariance()` and `sample(key, count)`: y's mean for numbers, and
            otherwise the outputs, such as log odds. Or these rows' known variances, as in `fit`.

    Returns:
        A `Predictive`, whose arrays are (n,) or (n, outputs), or (n, k) for classes.

    >>> import jbrnn, jax, jax.numpy as jnp
    >>> x = jnp.linspace(0, 3, 10)
    >>> model = jbrnn.fit(jax.random.key(0), x, jnp.sin(x), kernel=jbrnn.kernels.Matern52())
    >>> f = predictive(model, [1.0, 4, 5], noise=False)
    >>> f.covariance().shape, f.sample(jax.random.key(1), 20).shape
    ((3, 3), (20, 3))
    """
    x, layout, known = prediction.new_rows(model, x), model._layout, None
    if not isinstance(noise, bool | np.bool_):
        data.require_normal(model._likelihood, model)
        like = np.empty((len(x), model._targets))
        noise = layout.in_order(noise) if checks.column_names(noise) else noise
        known = checks.place(data.variances(noise, like, None, None), model.beta.dtype)
    elif not noise:
        return dataclasses.replace(function.of(model, x), _layout=layout)
    return dataclasses.replace(prediction.at_rows(model, x, known), _layout=layout)
