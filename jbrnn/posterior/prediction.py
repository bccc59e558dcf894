"""`predict` and `predictive`: the distribution of y, or that of the function behind it."""

import dataclasses

import numpy as np
from jax import Array

from jbrnn.core import checks, known_noise
from jbrnn.core.checks import Data, Values
from jbrnn.likelihoods.predictive import probabilities
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.posterior import distribution, function, members, more_rows
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device, tuning


@device.of_data
def predict(model: Model, x: Data) -> Values:
    """Returns the mean of y for each row of x, or the most probable class.

    Args:
        model: One fit's result.
        x: The inputs, (n, p). If both they and the training data have named columns, those are
            matched by name.

    Returns:
        (n,) or (n, outputs), in y's units or labels.
    """
    model = members.checked(model)
    x = more_rows.inputs(model, x)
    if model.layout.classes is None:
        return distribution.mean(model, x)
    return model.layout.classes.decode(_likeliest(model, x))


@device.of_data
def predictive(model: Model, x: Data, *, noise: bool | Data = True) -> Predictive:
    """Returns predictions with their uncertainty, mixed over any members.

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
    model = members.checked(model)
    x = more_rows.inputs(model, x)
    if not isinstance(noise, bool | np.bool_):
        result = distribution.at_rows(model, x, _known_variances(model, noise, len(x)))
    elif noise:
        model.likelihood.require_std(model.targets)
        result = distribution.at_rows(model, x, None)
    else:
        result = function.at_rows(model, x)
    return dataclasses.replace(result, layout=model.layout)


def _known_variances(model: Model, noise: Data, n: int) -> Array:
    more_rows.require_normal_noise(model.likelihood, model)
    if checks.column_names(noise):
        noise = model.layout.in_order(noise)
    variances = known_noise.checked(noise, np.empty((n, model.targets)), None, None)
    return checks.place(variances, model.beta.dtype)


@compiling.program(tuning=tuning.NETWORKS)
def _likeliest(model: Model, x: Array) -> Array:
    codes = probabilities.likeliest(distribution.at_rows(model, x))
    return model.layout.shaped_as_y(codes[:, None])
