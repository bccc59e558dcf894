"""The posterior of the function, without the noise and jointly over rows."""

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.model import Model, by_member
from jbrnn.brnn.posterior import prediction, undetected
from jbrnn.brnn.posterior.distributions import Exponentiated, Mixture, Predictive
from jbrnn.brnn.posterior.prediction import Outputs
from jbrnn.core import checks, compiling, device, linalg, scaling, warping
from jbrnn.core.jacobian import stacked
from jbrnn.core.trees import pytree
from jbrnn.core.warping import Logged
from jbrnn.likelihoods import Gaussian, Heteroscedastic


@pytree
class Function(Predictive):
    """For numbers, y's mean. For other likelihoods the outputs, such as log odds or a log count."""

    _marginals: Predictive
    _model: Model
    _x: Array

    def covariance(self) -> Array:
        self._require_room(3 * self._model._members)
        return _covariance(self)

    def sample(self, key: Array, count: int = 100) -> Array:
        self._require_room(4 * self._model._members, count := checks.whole_number("count", count))
        return _sample(self, checks.key(key), count)

    def _ends(self, tail: Array) -> tuple[Array, Array]:
        return self._marginals._ends(tail)

    def _log_density(self, y: Array) -> Array:
        return self._marginals._log_density(y)

    def _require_room(self, matrices: int, count: int = 0) -> None:
        n = len(self._x) * self._model._network.outputs
        size = n * (matrices * n + 2 * count + prediction.row_width(self._model))
        what, remedy = f"A covariance of {n:,} values", "Take fewer rows, or use jbrnn.draw."
        device.require_memory(size * self.mean.dtype.itemsize, what, remedy)


@compiling.program()
def of(model: Model, x: Array) -> Function:
    each = prediction.by_members(model, prediction.outputs_at, _in_own_units, x)
    centers, stds = (prediction.shaped_as_y(model, a) for a in each)
    if centers.shape[-1] == 1:
        p = Predictive(mean=centers[..., 0], std=stds[..., 0])
    else:
        least = jnp.finfo(stds.dtype).eps * abs(centers) + jnp.finfo(stds.dtype).tiny
        p = Mixture.of(centers, 0 * stds, jnp.maximum(stds, least), Gaussian())
    p = prediction.exponentiated(by_member(model), p)
    found = Function(mean=p.mean, std=p.std, _marginals=p, _model=model, _x=x)
    return prediction.marked(found, model, x)  # type: ignore[return-value]


def _in_own_units(member: Model, f: Outputs) -> tuple[Array, Array]:
    """The mean and the deviation. Those of a logarithm have half the noise's variance added."""
    variance = jnp.maximum(jnp.diagonal(f.covariance, 0, 1, 2), 0) + undetected.variance(member)
    mean, std, units = f.mean, scaling.root(variance), member.y_scaling
    if not member._is_number:
        return mean, std
    center, unit = (a.reshape(1, -1) for a in units)
    if isinstance(units, Logged):
        half = units.scale**2 / (4 * member._fitted_beta)
        half = jnp.where(units.ceiling > 0, half, 0).reshape(1, -1)
        center += half if f.noise is None else half * f.noise
    return center + unit * mean[:, : member._targets], unit * std[:, : member._targets]


def _joint(member: Model, x: Array) -> tuple[Array, Array, Array]:
    """The flat means and deviations, and their correlations."""
    z, process = prediction.scaled(member, x), member._process
    mean, std = _in_own_units(member, prediction.outputs_at(member, x))
    _, jacobian, covariance = prediction.linearized_at(member, z)
    (n, q, _), slopes = jacobian.shape, jacobian.dense()
    slopes += 0 if process is None else process.at(member.x_scaling, z).slopes
    matrix = covariance._between(stacked(slopes))
    matrix = matrix.reshape(n, q, n, q) + (process.between(member.x_scaling, z) if process else 0)
    factor, unseen = jnp.sqrt(member._inflation), jnp.diag(undetected.variance(member)[0])
    matrix *= jnp.outer(factor, factor).astype(matrix.dtype)[None, :, None]
    matrix += undetected.correlation(z)[:, None, :, None] * unseen[None, :, None]
    if isinstance(member._likelihood, Heteroscedastic):
        matrix = matrix[:, : q // 2, :, : q // 2]
    return mean.ravel(), std.ravel(), _correlations(matrix.reshape(mean.size, mean.size))


def _correlations(matrix: Array) -> Array:
    variances = jnp.diagonal(matrix)
    unit = jnp.where(variances > 0, jnp.where(variances > 0, variances, 1) ** -0.5, 0)
    scaled = jnp.clip(unit[:, None] * linalg.unfolded(matrix) * unit[None], -1, 1)
    return jnp.where(jnp.eye(len(matrix), dtype=bool), 1, scaled)


@device.of_data
@compiling.program()
def _covariance(p: Function) -> Array:
    """The correlations of a y that was fitted as its logarithm are the logarithm's."""
    means, stds, correlations = jax.lax.map(lambda a: _joint(a, p._x), by_member(p._model))
    apart = means - means.mean(axis=0, keepdims=True)
    mixed = jnp.sum(stds[:, :, None] * correlations * stds[:, None], axis=0) + apart.T @ apart
    matrix = jnp.outer(p.std, p.std) * _correlations(mixed)
    return matrix if p.mean.size == len(p.mean) else matrix.reshape(2 * p.mean.shape)


@device.of_data
@compiling.program("count")
def _sample(p: Function, key: Array, count: int) -> Array:
    def drawn(own: tuple[Model, Array]) -> Array:
        mean, std, correlations = _joint(own[0], p._x)
        normals = jax.random.normal(own[1], (-(-count // size), len(mean)), mean.dtype)
        # A row that is all but certain has correlations of mere rounding, so it must count little.
        by_output = jnp.maximum(std.reshape(len(p._x), -1), jnp.finfo(std.dtype).tiny ** 0.5)
        unit = jnp.tile(by_output.max(axis=0), len(p._x))
        root = linalg.semidefinite_root(jnp.outer(std / unit, std / unit) * correlations)
        root *= (std / jnp.linalg.norm(root, axis=1))[:, None]  # Whatever the factor has added.
        return mean[None] + normals @ root.T

    size = len((ensemble := by_member(p._model)).status)
    found = jax.lax.map(drawn, (ensemble, jax.random.split(key, size)))
    found = found.swapaxes(0, 1).reshape(-1, *p.mean.shape)[:count]
    if isinstance(p._marginals, Exponentiated):
        return warping.exponential(found, p._marginals._ceiling[None])
    return found
