"""A fitted model in words."""

import collections
import textwrap

import jax
import numpy as np
from numpy.typing import ArrayLike

from jbrnn.brnn.model import Model, by_member, members
from jbrnn.core.status import Status
from jbrnn.likelihoods import Gaussian
from jbrnn.likelihoods.continuous import Continuous


def summary(model: Model) -> str:
    """What was fitted, why the fit stopped, and what to do about it.

    Args:
        model: One fit's result, with any number of members.

    Returns:
        Lines of text.
    """
    size = members(model)
    m = by_member(jax.device_get(model))
    statuses = collections.Counter(Status(int(status)) for status in m.status)
    stops = (
        f"{f'{n} ' * (size > 1)}{s.name.lower().replace('_', ' ')}" for s, n in statuses.items()
    )
    inputs, epochs = m.x_scaling.scale.shape[1], round(m.epochs.mean())
    lines = {
        "network": f"{m._network}, {_many(m._occam.shape[1], 'parameter')}",
        "members": f"{size}, whose means follow" if size > 1 else "",
        "likelihood": "" if m._likelihood == Gaussian() else str(m._likelihood),
        "classes": str(m._layout.classes or ""),
        "data": f"{_many(m._count[0], 'row')}, {_many(inputs, 'input')}, {m.beta.dtype}",
        "scaling": {True: "", False: "none", "range": "onto [-1, 1]"}[m._standardize],
        "constant inputs": _constant_inputs(m) if epochs else "",
        "solver": m._covariance._name,
        "gamma": f"{m.gamma.mean():.1f} effective parameters",
        "prior": "none, so the log evidence is the BIC's" * m._prior.improper,
        "alpha": ", ".join(f"{name} {_alpha(a.mean(axis=0))}" for name, a in m.alpha.items()),
        "relevance": _relevance(m),
        "thresholds": _figures(m.thresholds),
        "beta": _noise(m) if m._likelihood.learns_beta else "",
        "training RMSE": "" if m.classes else _figures(m.rmse),
        "log evidence": f"{m.log_evidence.mean():.2f}",
        "status": f"{', '.join(stops)}, after {_many(epochs, 'epoch')}",
    }
    table = [f"  {name:<16} {text}" for name, text in lines.items() if text]
    notable = sorted(set(statuses) - {Status.CONVERGED}) or [Status.CONVERGED]
    advice = [textwrap.fill(status.advice, 88) for status in notable]
    return "\n".join(["Bayesian regularized network", *table, *advice])


def _many(count: float | jax.Array, noun: str) -> str:
    return f"{float(count):,.7g} {noun}{'' if count == 1 else 's'}"


def _figures(by_member: ArrayLike) -> str:
    return ", ".join(f"{value:.4g}" for value in np.ravel(np.mean(np.array(by_member), axis=0)))


def _alpha(alpha: jax.Array) -> str:
    return f"{alpha.min():.4g} to {alpha.max():.4g}" if alpha.ndim else f"{alpha:.4g}"


def _noise(m: Model) -> str:
    if not isinstance(m._likelihood, Continuous):
        return _figures(m.beta)
    kind = "sd" if m._likelihood == Gaussian() else "scale"
    noise = _figures(m.y_scaling.scale / np.sqrt(2 * m.beta))
    return f"{_figures(m.beta)} (noise of {kind} {noise} in y's units)"


def _name(m: Model, column: int) -> str:
    return repr(m.columns[column]) if m.columns else f"column {column}"


def _listed(items: list[str], count: int) -> str:
    return ", ".join(items) + (f" and {count - len(items):,} more" if count > len(items) else "")


def _constant_inputs(m: Model) -> str:
    constant = np.flatnonzero(m.x_scaling.scale[0] == 0).tolist()
    names = _listed([_name(m, i) for i in constant[:20]], len(constant))
    return names and f"{names} (ignored)"


def _relevance(m: Model) -> str:
    if m.relevance is None:
        return ""
    relevance = m.relevance.mean(axis=0)
    first = np.argsort(-relevance)[:8]
    return _listed([f"{_name(m, i)} {relevance[i]:.2g}" for i in first], len(relevance))
