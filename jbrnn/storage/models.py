"""The writer and the reader of a `Model`, key by key. docs/format.md says what each key holds.

A file's layout is its own, and does not follow the classes that a model is made of.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jbrnn.auto import automatic
from jbrnn.auto.automatic import AutomaticModel, BesideEffects
from jbrnn.auto.policy import Policy
from jbrnn.kernels.terms import Terms
from jbrnn.latent.inducing_reduction import InducingReduction
from jbrnn.latent.kronecker import KroneckerReduction
from jbrnn.latent.posterior import LatentPosterior
from jbrnn.latent.reduction import CholeskyReduction, Reduction, SolvedReduction
from jbrnn.latent.traits import TraitsReduction
from jbrnn.likelihoods.base import Likelihood
from jbrnn.networks import fixed
from jbrnn.networks.intercept import Intercept
from jbrnn.networks.network import MeanFunction
from jbrnn.posterior import members
from jbrnn.posterior.calibration import Calibration
from jbrnn.posterior.model import Model
from jbrnn.storage.kinds import Record

# A release that cannot use a part of a model refuses its kind, and does not read the rest.
MODELS = ("Model", "KernelModel", "ModelWithRidge")
PARTS = ("Process", "CoupledProcess", "SolvedProcess", "Terms")


def record_of(model: Model) -> Record:
    """Returns a model's record."""
    entries = {
        "params": model.params,
        "alpha": model.alpha,
        "beta": model.beta,
        "gamma": model.gamma,
        "log_evidence": model.log_evidence,
        "epochs": model.epochs,
        "status": model.status,
        "history": model.history,
        "rmse": model.rmse,
        "x_scaling": model.x_scaling,
        "y_scaling": model.y_scaling,
        "relevance": model.relevance,
        "thresholds": model.thresholds,
        "pull": model.occam,
        "shift": model.shift,
        "count": model.count,
        "covariance": model.covariance,
        "dtype": model.dtype,
        "network": model.mean_function,
        "likelihood": model.likelihood,
        "prior": model.partition,
        "members": model.members,
        "layout": model.layout,
    }
    entries |= _present(
        standardize=None if model.standardize is True else model.standardize,
        range=model.input_range,
        pattern=model.residual_correlation,
        beaten=model.beaten_network,
        capacity=model.capacity,
        room=model.room,
    )
    if model.latent is not None:
        return Record("KernelModel", entries | {"process": _process_record(model, model.latent)})
    if model.ridge is None:
        return Record("Model", entries)
    if np.any(members.choices_of_ridge(model)):
        return Record("ModelWithRidge", entries | {"ridge": model.ridge})
    shapes = jax.tree.map(lambda zeros: jax.ShapeDtypeStruct(zeros.shape, zeros.dtype), model.ridge)
    return Record("Model", entries | {"ridge": shapes})


def model_of(record: Record) -> Model:
    """Undoes `record_of`."""
    entries = record.entries
    model = Model(
        params=entries["params"],
        alpha=entries["alpha"],
        beta=entries["beta"],
        gamma=entries["gamma"],
        log_evidence=entries["log_evidence"],
        epochs=entries["epochs"],
        status=entries["status"],
        history=entries["history"],
        rmse=entries["rmse"],
        x_scaling=entries["x_scaling"],
        y_scaling=entries["y_scaling"],
        relevance=entries["relevance"],
        thresholds=entries["thresholds"],
        ridge=entries["ridge"] if record.kind == "ModelWithRidge" else entries.get("ridge"),
        occam=entries["pull"],
        shift=entries["shift"],
        count=entries["count"],
        covariance=entries["covariance"],
        input_range=entries.get("range"),
        residual_correlation=entries.get("pattern"),
        dtype=entries["dtype"],
        mean_function=entries["network"],
        likelihood=entries["likelihood"],
        partition=entries["prior"],
        standardize=entries.get("standardize", True),
        members=entries["members"],
        layout=entries["layout"],
        beaten_network=entries.get("beaten"),
        capacity=entries.get("capacity"),
        room=entries.get("room"),
    )
    if record.kind == "KernelModel" or "process" in entries:
        return _with_process(model, entries["process"])
    return model


def terms_record(terms: Terms, policy: Policy) -> Record:
    """Returns the record of some terms, which also says who chose them."""
    entries = {
        "kernels": terms.kernels,
        "variances": terms.variances,
        **_present(correlations=terms.correlations),
        "names": terms.names,
        "automatic": policy == AutomaticModel(),
        **_present(beside_effects=policy == BesideEffects() or None, rank=terms.rank),
    }
    return Record("Terms", entries)


def _process_record(model: Model, latent: LatentPosterior) -> Record:
    """A likelihood has either an inflation or a sharpness, so one key holds whichever it has."""
    calibration = jax.device_get(model.calibration)
    kind, of_reduction = _reduction_entries(latent.reduction, model.noise_correlation)
    entries = {
        "terms": terms_record(latent.terms, automatic.of_model(model)),
        "x": latent.x,
        "weights": latent.weights,
        "coupling": latent.coupling,
        "offset": model.offset,
        "calibration": np.ones(model.beta.shape, model.beta.dtype),
        "beta": model.fitted_beta,
        "share": np.ones(model.count.shape, model.count.dtype),
        **of_reduction,
        **_present(errors=model.variance_error_factor),
    }
    if calibration is not None:
        entries["calibration"] = np.asarray(calibration.inflation * calibration.sharpness)
        entries["share"] = calibration.weight_scale
        entries |= _present(profile=calibration.profile)
    return Record(kind, entries)


def _reduction_entries(
    reduction: Reduction, correlation: Array | None
) -> tuple[str, dict[str, Any]]:
    """Returns the kind of a process, and the keys that depend on its form."""
    unused = dict.fromkeys(("noise", "spread", "missed"))
    coupled = unused | {"correlation": correlation, "mixing": None, "gains": None}
    match reduction:
        case CholeskyReduction(factors, noise_stds):
            return "Process", unused | {"root": factors, "noise": noise_stds}
        case InducingReduction(prior_factors, factors, absorbed):
            return "Process", unused | {
                "root": prior_factors,
                "spread": factors,
                "missed": absorbed,
            }
        case TraitsReduction(factor, noise_factors):
            return "CoupledProcess", coupled | {"root": factor, "noise": noise_factors}
        case KroneckerReduction(row_factor, mixing, gains, noise_factors):
            root = np.expand_dims(jax.device_get(row_factor), -3)
            entries = {"root": root, "noise": noise_factors, "mixing": mixing, "gains": gains}
            return "CoupledProcess", coupled | entries
        case SolvedReduction(factorization):
            return "SolvedProcess", {"factorization": factorization}
    raise ValueError(f"A model with a {type(reduction).__name__} cannot be saved.")


def _with_process(model: Model, process: Record) -> Model:
    entries = process.entries
    of_terms = entries["terms"].entries
    terms = Terms(
        kernels=of_terms["kernels"],
        variances=of_terms["variances"],
        correlations=of_terms.get("correlations"),
        names=of_terms["names"],
        rank=of_terms.get("rank"),
    )
    latent = LatentPosterior(
        terms=terms.for_rows_in(model.x_scaling),
        x=entries["x"],
        weights=entries["weights"],
        coupling=entries["coupling"],
        reduction=_reduction_of(process),
    )
    model = dataclasses.replace(
        model,
        latent=latent,
        offset=entries["offset"],
        noise_correlation=entries["correlation"] if process.kind == "CoupledProcess" else None,
        variance_error_factor=entries.get("errors"),
    )
    beside_effects = of_terms.get("beside_effects", False)
    if of_terms["automatic"]:
        model = dataclasses.replace(model, mean_function=_with_final_offset(model.mean_function))
    if of_terms["automatic"] or beside_effects:
        calibration = _calibration_of(entries, model.likelihood, beside_effects)
        model = dataclasses.replace(model, calibration=calibration)
    return model


def _reduction_of(process: Record) -> Reduction:
    entries = process.entries
    if process.kind == "SolvedProcess":
        return SolvedReduction(entries["factorization"])
    root = entries["root"]
    if process.kind == "Process" and entries["spread"] is None:
        return CholeskyReduction(root, entries["noise"])
    if process.kind == "Process":
        return InducingReduction(root, entries["spread"], entries["missed"])
    if entries["mixing"] is None:
        return TraitsReduction(root, entries["noise"])
    row_factor = jax.device_put(np.squeeze(jax.device_get(root), -3))
    return KroneckerReduction(row_factor, entries["mixing"], entries["gains"], entries["noise"])


def _calibration_of(
    entries: dict[str, Any], likelihood: Likelihood, beside_effects: bool
) -> Calibration:
    factor = entries["calibration"]
    ones = jax.device_put(np.ones(factor.shape, factor.dtype))
    return Calibration(
        inflation=factor if likelihood.has_additive_noise else ones,
        sharpness=ones if likelihood.has_additive_noise else factor,
        fitted_beta=entries["beta"],
        weight_scale=entries["share"],
        profile=entries.get("profile"),
        beside_effects=beside_effects,
    )


def _with_final_offset(function: MeanFunction) -> MeanFunction:
    """Returns the automatic model's mean function, which never learns an intercept."""
    if isinstance(function, fixed.Fixed):
        return dataclasses.replace(function, network=_with_final_offset(function.network))
    if isinstance(function, Intercept):
        return dataclasses.replace(function, is_learned=False)
    return function


def _present(**optional: Any) -> dict[str, Any]:
    return {key: value for key, value in optional.items() if value is not None}
