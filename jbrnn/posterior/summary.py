"""A fitted model in words."""

import collections
import textwrap

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jbrnn.core import padding
from jbrnn.core.status import Status
from jbrnn.core.warping import Logged
from jbrnn.inference.mackay import LARGEST_ALPHA
from jbrnn.kernels.effects import Linear
from jbrnn.networks import fixed
from jbrnn.networks.network import row_format_of
from jbrnn.posterior import members
from jbrnn.posterior.model import Model
from jbrnn.priors.partition import FIXED

_WIDTH = 88
_SCALINGS = {True: "", False: "none", "range": "onto [-1, 1]", "robust": "robust"}
_TOO_SMALL = (
    "Neighbouring rows have much the same residual, so the network is too small for a pattern in "
    'the data. Use more neurons, or kernel="auto".'
)


def summary(model: Model) -> str:
    """Says what was fitted, why the fit stopped, and what to do about it.

    Args:
        model: One fit's result, with any number of members.

    Returns:
        Lines of text.
    """
    with jax.enable_x64():  # So that it takes an estimator's model. All else is on the host.
        model = members.checked(model)
    model = members.stacked(jax.device_get(model))
    lines = {
        "network": _network(model),
        "kernel terms": _terms(model),
        "Monte Carlo": _monte_carlo_errors(model),
        "second member": _second_member(model),
        "held-out rows": _held_out_errors(model),
        "outputs": _outputs(model),
        "members": _members(model),
        "likelihood": _likelihood(model),
        "exposure": _exposure(model),
        "classes": str(model.layout.classes or ""),
        "data": _data(model),
        "counted as": _counted(model),
        "scaling": _SCALINGS[model.standardize],
        "fitted to": "the logarithm of y, whose units the variances have" * _is_logged(model),
        "constant inputs": _constant_inputs(model),
        "solver": _solver(model),
        "gamma": f"{model.gamma.mean():.1f} effective parameters",
        "prior": "none, so the log evidence is the BIC's" * model.partition.improper,
        "alpha": _alphas(model),
        "relevance": _relevance(model),
        "thresholds": _figures(model.thresholds),
        "beta": _noise(model),
        "training RMSE": _figures(model.rmse) * (model.classes is None),
        "log evidence": f"{model.log_evidence.mean():.2f}",
        "status": _status(model),
    }
    table = [f"  {name:<16} {text}" for name, text in lines.items() if text]
    advice = [textwrap.fill(text, _WIDTH) for text in _advice(model)]
    return "\n".join([_title(model), *table, *advice])


def _title(model: Model) -> str:
    if model.beaten_network is not None:
        return "Ridge regression"
    if model.latent is None or model.is_automatic or fixed.has_network(model.mean_function):
        return "Bayesian regularized network"
    has_effects = model.terms.codes or fixed.columns_of(model.mean_function)
    if has_effects or all(isinstance(kernel, Linear) for kernel in model.terms.multiplicands):
        return "Mixed model"
    return "Gaussian process"


def _network(model: Model) -> str:
    if fixed.is_zero(model.mean_function):
        return str(model.mean_function)
    if model.second is not None and not fixed.has_network(model.mean_function):
        return "in the second member alone"
    text = f"{model.mean_function}, {_many(model.size, 'parameter')}"
    if model.beaten_network is not None:
        return f"{text}, since ridge regression found a signal that {model.beaten_network} missed"
    if _is_pruned(model):
        return f"{text}, switched off since it adds nothing"
    return text


def _terms(model: Model) -> str:
    described = []
    for name in model.terms.by_name():
        variances = np.asarray(model.variances[name])
        if variances.ndim > 1:
            variances = np.diagonal(variances, axis1=1, axis2=2)
        described.append(f"{name} {_figures(variances)}")
    return f"{'; '.join(described)} (variances)" * bool(described)


def _monte_carlo_errors(model: Model) -> str:
    errors = model.variance_errors
    if model.latent is None or errors is None or not model.latent.monte_carlo_share:
        return ""
    described = []
    for name, error in errors.items():
        by_trait = np.diagonal(error, axis1=1, axis2=2) if error.ndim > 1 else error
        described.append(f"{name} {_figures(model.latent.monte_carlo_share * by_trait)}")
    return f"errors of at most {'; '.join(described)}"


def _second_member(model: Model) -> str:
    if model.second is None:
        return ""
    weight = model.second.weight.mean()
    if not weight:
        return "a network inside the kernel, left out since it adds nothing"
    return f"a network inside the kernel, with {weight:.0%} of each prediction"


def _held_out_errors(model: Model) -> str:
    if model.second is None:
        return ""
    first, second, both = model.second.held_out_errors.mean(axis=0)
    measure = "loss"
    if model.likelihood.has_normal_noise:
        measure = "RMSE" if model.targets == 1 else "RMSE in standard deviations"
    return (
        f"{measure} {first:.4g} by the first member, {second:.4g} by the second, {both:.4g} by both"
    )


def _outputs(model: Model) -> str:
    rank = model.terms.rank
    if model.latent is None or model.targets == 1:
        return ""
    if rank is None:
        return "independent"
    return "correlated" + f", through {_many(rank, 'common factor')}" * (rank < model.targets)


def _members(model: Model) -> str:
    if len(model.status) == 1:
        return ""
    text = f"{len(model.status)}, whose means follow"
    if model.ridge is None:
        return text
    return f"{text}; in {model.ridge.is_chosen.sum()}, ridge regression has replaced the network"


def _likelihood(model: Model) -> str:
    return str(model.likelihood) * (not model.likelihood.has_normal_noise)


def _exposure(model: Model) -> str:
    column = model.likelihood.exposure_column
    if column is None:
        return ""
    return _name(model, column)


def _data(model: Model) -> str:
    row_format = row_format_of(model.mean_function)
    inputs = _many(len(_real_inputs(model)) if row_format is None else row_format.size, "input")
    return f"{_many(model.count[0], 'row')}, {inputs}, {model.beta.dtype}"


def _counted(model: Model) -> str:
    if model.latent is None or model.calibration is None:
        return ""
    count = float(model.count[0] * model.calibration.weight_scale[0])
    if abs(count - model.count[0]) < 0.5:
        return ""
    about = "about " * (not model.latent.reduction.is_exact)
    return f"{about}{_many(round(count), 'row')}, since copies and the weights' scale add nothing"


def _constant_inputs(model: Model) -> str:
    if not round(model.epochs.mean()):  # The rows were refused.
        return ""
    inputs = [j for j in _real_inputs(model) if j != model.likelihood.exposure_column]
    constant = [j for j in inputs if model.x_scaling.scale[0, j] == 0]
    names = _listed([_name(model, j) for j in constant[:20]], len(constant))
    return f"{names} (ignored)" * bool(constant)


def _solver(model: Model) -> str:
    if model.latent is None:
        return model.covariance.form_name
    return f"{model.covariance.form_name}, with {model.latent.describe()}"


def _alphas(model: Model) -> str:
    if not fixed.has_network(model.mean_function) or _is_pruned(model):
        return ""
    described = []
    for name, by_member in _learned_alphas(model).items():
        alpha = by_member.mean(axis=0)
        if alpha.ndim:
            described.append(f"{name} {alpha.min():.4g} to {alpha.max():.4g}")
        else:
            described.append(f"{name} {alpha:.4g}")
    return ", ".join(described)


def _relevance(model: Model) -> str:
    """Lists the most relevant inputs. A level's code has no slope, and so is not among them."""
    if model.relevance is None:
        return ""
    relevance = model.relevance.mean(axis=0)
    inputs = [j for j in _real_inputs(model) if j not in model.terms.codes]
    first = sorted(inputs, key=lambda j: -relevance[j])[:8]
    return _listed([f"{_name(model, j)} {relevance[j]:.2g}" for j in first], len(inputs))


def _noise(model: Model) -> str:
    if not model.likelihood.learns_beta:
        return ""
    beta = _figures(model.beta)
    if not model.likelihood.has_additive_noise:
        return model.likelihood.beta_in_words.format(beta=beta)
    scale = _figures(model.y_scaling.scale / np.sqrt(2 * model.beta))
    units = f"{'log ' * _is_logged(model)}y's units"
    return model.likelihood.beta_in_words.format(beta=beta, scale=scale, units=units)


def _statuses(model: Model) -> collections.Counter[Status]:
    return collections.Counter(Status(int(status)) for status in model.status)


def _status(model: Model) -> str:
    stops = []
    for status, count in _statuses(model).items():
        stops.append(f"{count} " * (len(model.status) > 1) + status.name.lower().replace("_", " "))
    return f"{', '.join(stops)}, after {_many(round(model.epochs.mean()), 'epoch')}"


def _advice(model: Model) -> list[str]:
    advice = [status.advice for status in sorted(_statuses(model)) if status != Status.CONVERGED]
    if _is_too_small(model):
        advice.append(_TOO_SMALL)
    return advice or [Status.CONVERGED.advice]


def _learned_alphas(model: Model) -> dict[str, Array]:
    return {name: alpha for name, alpha in model.alpha.items() if name != FIXED}


def _is_pruned(model: Model) -> bool:
    """Returns whether a network stands beside kernel terms, and has no effect."""
    if model.latent is None or not fixed.has_network(model.mean_function):
        return False
    return all(np.all(alpha >= LARGEST_ALPHA / 2) for alpha in _learned_alphas(model).values())


def _is_logged(model: Model) -> bool:
    return isinstance(model.y_scaling, Logged) and bool(np.any(model.y_scaling.ceiling))


def _is_too_small(model: Model) -> bool:
    """Returns whether errors that matter are alike in neighbouring rows, beyond any chance."""
    if model.residual_correlation is None or model.count[0] < 50:
        return False
    matters = model.rmse > 0.05 * model.y_scaling.scale
    are_alike = model.residual_correlation.reshape(model.rmse.shape) > 0.5
    return bool(np.any(np.all(matters & are_alike, axis=0)))


def _real_inputs(model: Model) -> list[int]:
    return padding.real_inputs(model.columns, model.inputs).tolist()


def _name(model: Model, column: int) -> str:
    if model.columns:
        return repr(model.columns[column])
    return f"column {column}"


def _many(count: float | Array, noun: str) -> str:
    return f"{float(count):,.7g} {noun}{'s' * bool(count != 1)}"


def _figures(by_member: ArrayLike) -> str:
    return ", ".join(f"{value:.4g}" for value in np.ravel(np.mean(np.array(by_member), axis=0)))


def _listed(items: list[str], count: int) -> str:
    return ", ".join(items) + f" and {count - len(items):,} more" * (count > len(items))
