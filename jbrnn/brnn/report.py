"""A fitted model in words."""

import collections
import textwrap

import jax
import numpy as np
from numpy.typing import ArrayLike

from jbrnn.brnn.data import exposure
from jbrnn.brnn.marginal.base import OFF
from jbrnn.brnn.model import Model, by_member, members
from jbrnn.core import padding
from jbrnn.core.status import Status
from jbrnn.core.warping import Logged
from jbrnn.likelihoods import Gaussian, Heteroscedastic, NegativeBinomial
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.networks.constant import Constant
from jbrnn.networks.fixed import bare
from jbrnn.priors.partition import FIXED

_SCALINGS = {True: "", False: "none", "range": "onto [-1, 1]", "robust": "robust"}
_TOO_SMALL = (
    "Neighbouring rows have much the same residual, so the network is too small for a pattern in "
    'the data. Use more neurons, or kernel="auto".'
)


def summary(model: Model) -> str:
    """What was fitted, why the fit stopped, and what to do about it.

    Args:
        model: One fit's result, with any number of members.

    Returns:
        Lines of text.
    """
    with jax.enable_x64():  # So that it takes an estimator's model. All else is on the host.
        size = members(model)
    m = by_member(jax.device_get(model))
    statuses = collections.Counter(Status(int(status)) for status in m.status)
    stops = (
        f"{f'{n} ' * (size > 1)}{s.name.lower().replace('_', ' ')}" for s, n in statuses.items()
    )
    inputs = len(_real_inputs(m))
    epochs = round(m.epochs.mean())
    lines = {
        "network": f"{m._network}, {_many(m._occam.shape[1], 'parameter')}"
        + ", switched off since it adds nothing" * (is_off := _is_off(m)),
        "kernel terms": _terms(m),
        "outputs": _outputs(m),
        "members": f"{size}, whose means follow" if size > 1 else "",
        "likelihood": "" if m._likelihood == Gaussian() else str(m._likelihood),
        "exposure": "" if (column := exposure(m._likelihood)) is None else _name(m, column),
        "classes": str(m._layout.classes or ""),
        "data": f"{_many(m._count[0], 'row')}, {_many(inputs, 'input')}, {m.beta.dtype}",
        "counted as": _counted(m),
        "scaling": _SCALINGS[m._standardize],
        "fitted to": "the logarithm of y, whose units the variances have" * _is_logged(m),
        "constant inputs": _constant_inputs(m) if epochs else "",
        "solver": _solver(m),
        "gamma": f"{m.gamma.mean():.1f} effective parameters",
        "prior": "none, so the log evidence is the BIC's" * m._prior.improper,
        "alpha": ", ".join(f"{name} {_alpha(a.mean(axis=0))}" for name, a in _alphas(m).items())
        * (not isinstance(bare(m._network), Constant) and not is_off),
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
    if _is_too_small(m):
        advice = [
            *advice[: len(statuses) - (Status.CONVERGED in statuses)],
            textwrap.fill(_TOO_SMALL, 88),
        ]
    is_mixed = (
        m._process and not m._process.terms.automatic and isinstance(bare(m._network), Constant)
    )
    return "\n".join(
        ["Mixed model" if is_mixed else "Bayesian regularized network", *table, *advice]
    )


def _terms(m: Model) -> str:
    variances = {name: a for name, a in m.variances.items() if name != "noise"}
    each = (a if a.ndim == 1 else np.diagonal(a, axis1=1, axis2=2) for a in variances.values())
    listed = "; ".join(f"{name} {_figures(a)}" for name, a in zip(variances, each, strict=True))
    return listed and f"{listed} (variances)"


def _outputs(m: Model) -> str:
    if m._process is None or m._targets == 1:
        return ""
    if not (rank := m._process.terms.rank):
        return "independent"
    return "correlated" + f", through {_many(rank, 'common factor')}" * (rank < m._targets)


def _solver(m: Model) -> str:
    if m._process is None:
        return m._covariance._name
    kernel = (
        "the exact kernel"
        if m._process.spread is None
        else _many(m._process.x.shape[1], "inducing row") + " and a kernel learned on a sample"
    )
    return f"{m._covariance._name}, with {kernel}"


def _counted(m: Model) -> str:
    if m._process is None:
        return ""
    count = float(m._count[0] * m._process.share[0])
    if abs(count - m._count[0]) < 0.5:
        return ""
    about = "about " * (m._process.spread is not None)
    return f"{about}{_many(round(count), 'row')}, since copies and the weights' scale add nothing"


def _alphas(m: Model) -> dict[str, jax.Array]:
    return {name: a for name, a in m.alpha.items() if name != FIXED}


def _is_off(m: Model) -> bool:
    has_network = m._process is not None and not isinstance(bare(m._network), Constant)
    return has_network and all(np.all(a >= OFF / 2) for a in _alphas(m).values())


def _is_logged(m: Model) -> bool:
    return isinstance(m.y_scaling, Logged) and bool(np.any(m.y_scaling.ceiling))


def _is_too_small(m: Model) -> bool:
    """Whether errors that matter are alike in neighbouring rows, beyond any chance."""
    if m._pattern is None or m._count[0] < 50:
        return False
    matters = m.rmse > 0.05 * m.y_scaling.scale
    return bool(np.any(np.all(matters & (m._pattern.reshape(m.rmse.shape) > 0.5), axis=0)))


def _many(count: float | jax.Array, noun: str) -> str:
    return f"{float(count):,.7g} {noun}{'' if count == 1 else 's'}"


def _figures(by_member: ArrayLike) -> str:
    return ", ".join(f"{value:.4g}" for value in np.ravel(np.mean(np.array(by_member), axis=0)))


def _alpha(alpha: jax.Array) -> str:
    return f"{alpha.min():.4g} to {alpha.max():.4g}" if alpha.ndim else f"{alpha:.4g}"


def _noise(m: Model) -> str:
    if isinstance(m._likelihood, NegativeBinomial):
        return f"{_figures(m.beta)} (the variance is mean + mean^2 / beta)"
    if not isinstance(m._likelihood, Continuous):
        return "" if isinstance(m._likelihood, Heteroscedastic) else _figures(m.beta)
    kind = "sd" if m._likelihood == Gaussian() else "scale"
    noise = _figures(m.y_scaling.scale / np.sqrt(2 * m.beta))
    return f"{_figures(m.beta)} (noise of {kind} {noise} in {'log ' * _is_logged(m)}y's units)"


def _name(m: Model, column: int) -> str:
    return repr(m.columns[column]) if m.columns else f"column {column}"


def _listed(items: list[str], count: int) -> str:
    return ", ".join(items) + (f" and {count - len(items):,} more" if count > len(items) else "")


def _real_inputs(m: Model) -> np.ndarray:
    return padding.real_inputs(m.columns, m.x_scaling.scale.shape[1])


def _constant_inputs(m: Model) -> str:
    constant = [j for j in _real_inputs(m).tolist() if m.x_scaling.scale[0, j] == 0]
    constant = [j for j in constant if j != exposure(m._likelihood)]
    names = _listed([_name(m, i) for i in constant[:20]], len(constant))
    return names and f"{names} (ignored)"


def _relevance(m: Model) -> str:
    """Lists the most relevant inputs. A level's code has no slope, and so is not among them."""
    if m.relevance is None:
        return ""
    relevance = m.relevance.mean(axis=0)
    codes = m._process.terms.codes if m._process else ()
    inputs = [j for j in _real_inputs(m).tolist() if j not in codes]
    first = sorted(inputs, key=lambda j: -relevance[j])[:8]
    return _listed([f"{_name(m, j)} {relevance[j]:.2g}" for j in first], len(inputs))
