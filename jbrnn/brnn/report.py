"""A fitted model in words."""

import textwrap

import jax
import numpy as np

from jbrnn.brnn.model import Model
from jbrnn.brnn.posterior import require_one
from jbrnn.core.status import Status


def summary(model: Model) -> str:
    """What was fitted, why the fit stopped, and what to do about it."""
    require_one(model)
    m = jax.device_get(model)
    status, inputs = Status(int(m.status)), len(m.x_scaling.scale)
    size = sum(leaf.size for leaf in jax.tree.leaves(m.params))
    noise = m.y_scaling.scale * np.sqrt(m._likelihood.variance(m.beta))
    lines = {
        "network": f"{m._network}, {_many(size, 'parameter')}",
        "data": f"{_many(m._count, 'row')}, {_many(inputs, 'input')}, {m.beta.dtype}",
        "constant inputs": _constant_inputs(m) if m.epochs else "",
        "solver": m._covariance.form,
        "gamma": f"{m.gamma:.1f} effective parameters",
        "alpha": ", ".join(f"{name} {value:.4g}" for name, value in m.alpha.items()),
        "beta": f"{m.beta:.4g} (noise of sd {noise:.4g} in y's units)",
        "training RMSE": f"{m.rmse:.4g}",
        "log evidence": f"{m.log_evidence:.2f}",
        "status": f"{status.name.lower().replace('_', ' ')}, after {_many(m.epochs, 'epoch')}",
    }
    table = [f"  {name:<16} {text}" for name, text in lines.items() if text]
    return "\n".join(["Bayesian regularized network", *table, textwrap.fill(status.advice, 88)])


def _many(count: float | jax.Array, noun: str) -> str:
    return f"{float(count):,.7g} {noun}{'' if count == 1 else 's'}"


def _constant_inputs(model: Model, most: int = 20) -> str:
    constant = np.flatnonzero(model.x_scaling.scale == 0)
    names = [repr(model.columns[i]) if model.columns else f"column {i}" for i in constant[:most]]
    more = f" and {len(constant) - most:,} more" if len(constant) > most else ""
    return f"{', '.join(names)}{more} (ignored)" if names else ""
