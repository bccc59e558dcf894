"""From the members' posteriors of the outputs to the distribution of y.

The likelihood supplies both steps: what it needs of one member, and the mixture of those.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core.warping import Logged
from jbrnn.likelihoods.noise import OutputPosterior
from jbrnn.likelihoods.predictive import exponentiated
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.posterior import extrapolation, members, outputs
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device, tuning

R = TypeVar("R")

_NUMBERS_FOR_A_MEAN = 64  # About what the mean function works with for one output.


@compiling.program(tuning=tuning.NETWORKS)
def at_rows(model: Model, x: Array, noise: Array | None = None) -> Predictive:
    """Returns y's distribution at rows that have been checked, with any known variances."""
    return extrapolation.marked(of_outputs(model, outputs.at, x, noise), model, x)


def of_outputs(
    model: Model,
    posterior: Callable[[Model, R], OutputPosterior],
    data: R,
    noise: Array | None = None,
) -> Predictive:
    """Returns y's distribution for some rows.

    Args:
        posterior: From a member and a chunk of the data to its outputs' posterior.
        data: Any arrays by row.
        noise: The rows' known variances, in y's units.
    """
    likelihood = model.likelihood

    def summary(member: Model, part: tuple[R, Array | None]) -> tuple[Array, ...]:
        some_rows, variances = part
        f = posterior(member, some_rows)
        if variances is not None:
            f = f._replace(noise_factor=_ratio_to_learned_noise(member, variances))
        return likelihood.member_summary(f, member.noise, member.y_scaling)

    numbers = outputs.numbers_per_row(model) + likelihood.numbers_per_summary(model.outputs)
    by_member = members.each_by_rows(summary, model, (data, noise), numbers)
    summaries = [jnp.moveaxis(values, 0, -1) for values in by_member]
    mixed = likelihood.mixed_predictive(summaries, model.layout, model.targets)
    return exponentiated.in_units_of_y(mixed, members.first(model).y_scaling)


def mean(model: Model, x: Array) -> Array:
    """Returns the mean of `at_rows`, without the outputs' covariance where that is not needed."""
    return _mean(model, x, _may_take_logarithms(model))


def _may_take_logarithms(model: Model) -> bool:
    """Returns False if the host can tell that no column of y was fitted in logarithms."""
    if not isinstance(model.y_scaling, Logged):
        return False
    if not device.is_at_hand(model.y_scaling.ceiling):
        return True
    return bool(np.any(jax.device_get(model.y_scaling.ceiling) > 0))


@compiling.program("may_take_logarithms", tuning=tuning.NETWORKS)
def _mean(model: Model, x: Array, may_take_logarithms: bool) -> Array:
    def of_member(member: Model, x: Array) -> Array:
        f = outputs.mean_at(member, outputs.scaled(member, x)) + outputs.offsets(member, x)
        means = member.likelihood.means_of_rows(f, member.noise, member.y_scaling)
        return outputs.unless_finite(x, means)

    def plug_in() -> Array:
        numbers = model.inputs + _NUMBERS_FOR_A_MEAN * model.outputs
        return model.layout.shaped_as_y(members.each_by_rows(of_member, model, x, numbers).mean(0))

    def integrated() -> Array:
        return at_rows(model, x).mean

    if not model.likelihood.has_plug_in_mean:
        return integrated()
    if may_take_logarithms:
        assert isinstance(model.y_scaling, Logged)
        return lax.cond(jnp.any(model.y_scaling.ceiling > 0), integrated, plug_in)
    return plug_in()


def _ratio_to_learned_noise(member: Model, variances: Array) -> Array:
    """Returns that of known variances, (n, q). It is never quite 0."""
    learned_std = (member.y_scaling.scale / jnp.sqrt(2 * member.beta)).reshape(1, -1)
    stds = jnp.sqrt(variances.astype(learned_std.dtype)).reshape(len(variances), member.targets)
    return jnp.maximum(stds / learned_std, jnp.finfo(learned_std.dtype).eps) ** 2
