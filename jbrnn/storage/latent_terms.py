"""The writer and the reader of a model's latent term. docs/format.md says what each key holds.

A file calls the latent term its *process*, and has a kind of process for each way of predicting.
It leaves out a large factor that follows from the rows, and the reader computes it again.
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
from jbrnn.latent import dense, sparse_analysis
from jbrnn.latent.inducing_reduction import InducingReduction
from jbrnn.latent.kronecker import KroneckerReduction
from jbrnn.latent.local_posterior import LocalPosterior
from jbrnn.latent.posterior import LatentPosterior
from jbrnn.latent.reduction import CholeskyReduction, Reduction, SolvedReduction
from jbrnn.latent.sparse import Sparse
from jbrnn.latent.sparse_iteration import Iterated
from jbrnn.latent.sparse_posterior import SparsePosterior
from jbrnn.latent.traits import TraitsReduction
from jbrnn.likelihoods.base import Likelihood
from jbrnn.networks import fixed
from jbrnn.networks.intercept import Intercept
from jbrnn.networks.network import MeanFunction
from jbrnn.posterior.calibration import Calibration
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device
from jbrnn.storage import user_code
from jbrnn.storage.kinds import Record, present

KINDS = (
    "Process",
    "BareProcess",
    "LocalProcess",
    "CoupledProcess",
    "SolvedProcess",
    "SparseProcess",
    "Terms",
)

_MOST_ROWS_OF_A_KEPT_FACTOR = 512  # So small a factor is read more quickly than it is computed.


def terms_record(terms: Terms, policy: Policy) -> Record:
    """Returns the record of some terms, which also says who chose them."""
    entries: dict[str, Any] = {
        "kernels": terms.kernels,
        "variances": terms.variances,
        **present(correlations=terms.correlations),
        "names": terms.names,
        "automatic": policy == AutomaticModel(),
    }
    if policy == BesideEffects():
        entries["beside_effects"] = True
    entries |= present(rank=terms.rank)
    if terms.absorbed:
        entries["absorbed"] = terms.absorbed
    return Record("Terms", entries)


def record_of(model: Model, latent: LatentPosterior) -> Record:
    """Returns the record of a model's latent term.

    A likelihood has either an inflation or a sharpness, so one key holds whichever it has.
    """
    of_form = _record_of_form(latent, model.noise_correlation)
    entries = {
        "terms": terms_record(latent.terms, automatic.of_model(model)),
        "x": latent.x,
        "weights": latent.weights,
        "coupling": latent.coupling,
        "offset": model.offset,
        "calibration": np.ones(model.beta.shape, model.beta.dtype),
        "beta": model.fitted_beta,
        "share": np.ones(model.count.shape, model.count.dtype),
        **of_form.entries,
        **present(errors=model.variance_error_factor),
    }
    calibration = jax.device_get(model.calibration)
    if calibration is not None:
        entries["calibration"] = np.asarray(calibration.inflation * calibration.sharpness)
        entries["share"] = calibration.weight_scale
        entries |= present(profile=calibration.profile)
    return Record(of_form.kind, entries)


def _record_of_form(latent: LatentPosterior, correlation: Array | None) -> Record:
    """Returns the kind of a process, with those of its entries that depend on its form."""
    if isinstance(latent, LocalPosterior):
        return Record("LocalProcess", _local_entries(latent))
    if isinstance(latent, SparsePosterior):
        return Record("SparseProcess", _sparse_entries(latent, correlation))
    unused = dict.fromkeys(("noise", "spread", "missed"))
    coupled = unused | {"correlation": correlation, "mixing": None, "gains": None}
    match latent.reduction:
        case CholeskyReduction(_, noise_stds) if _leaves_out_factor(latent):
            return Record("BareProcess", {"noise": noise_stds})
        case CholeskyReduction(factors, noise_stds):
            return Record("Process", unused | {"root": factors, "noise": noise_stds})
        case InducingReduction(prior_factors, factors, absorbed):
            entries = {"root": prior_factors, "spread": factors, "missed": absorbed}
            return Record("Process", unused | entries)
        case TraitsReduction(factor, noise_factors):
            return Record("CoupledProcess", coupled | {"root": factor, "noise": noise_factors})
        case KroneckerReduction(row_factor, mixing, gains, noise_factors):
            root: Any = np.expand_dims(jax.device_get(row_factor), -3)
            entries = {"root": root, "noise": noise_factors, "mixing": mixing, "gains": gains}
            return Record("CoupledProcess", coupled | entries)
        case SolvedReduction(factorization):
            return Record("SolvedProcess", {"factorization": factorization})
    raise ValueError(f"A model with a {type(latent.reduction).__name__} cannot be saved.")


def _leaves_out_factor(latent: LatentPosterior) -> bool:
    """Returns whether a factor is large, and follows from what the file holds besides."""
    terms = latent.terms
    if terms.codes or any(user_code.is_in_kernel(kernel) for kernel in terms.multiplicands):
        return False
    return latent.x.shape[-2] > _MOST_ROWS_OF_A_KEPT_FACTOR


def _local_entries(latent: LocalPosterior) -> dict[str, Any]:
    """Returns the entries of local blocks. The inducing rows' posterior follows from them."""
    assert isinstance(latent.reduction, InducingReduction)
    return {
        "rows": latent.training_x,
        "precision": latent.precision,
        "columns": latent.columns,
        "tree": latent.tree,
        "whitening": latent.reduction.prior_factors,
        "weight_factors": latent.weight_factors,
        "block_weights": latent.block_weights,
        "exact": latent.exact,
        "block": latent.block,
    }


def _local_posterior(terms: Terms, entries: dict[str, Any]) -> LocalPosterior:
    """Undoes `_local_entries`."""
    weight_factors, whitening = jax.device_get((entries["weight_factors"], entries["whitening"]))
    absorbed = np.zeros(whitening.shape[:-2], whitening.dtype)
    factors, absorbed = jax.device_put((weight_factors @ whitening, absorbed))
    return LocalPosterior(
        terms=terms,
        x=entries["x"],
        weights=entries["weights"],
        coupling=entries["coupling"],
        reduction=InducingReduction(entries["whitening"], factors, absorbed),
        training_x=entries["rows"],
        precision=entries["precision"],
        columns=entries["columns"],
        tree=entries["tree"],
        weight_factors=entries["weight_factors"],
        block_weights=entries["block_weights"],
        exact=entries["exact"],
        block=entries["block"],
        idle=entries["coupling"].shape[-1] + 1 - entries["columns"].shape[-1],
    )


def _sparse_entries(latent: SparsePosterior, correlation: Array | None) -> dict[str, Any]:
    """Returns the equations without their factors. Only a Monte Carlo fit keeps its solutions."""
    factorization = latent.factorization
    entries = {
        "weights": None,
        "coupling": None,
        "groupings": latent.equations.layout,
        "sites": factorization.sites,
        "columns": latent.columns,
        "distinct": latent.distinct,
        "flat": latent.flat_precision,
        "correlation": correlation,
    }
    if not isinstance(factorization, Iterated):
        return entries
    return entries | {
        "draws": factorization.draws,
        "sampled": factorization.errors,
        "solutions": latent.solutions,
    }


def _sparse_posterior(terms: Terms, entries: dict[str, Any]) -> SparsePosterior:
    """Undoes `_sparse_entries`, by setting up the equations again."""
    is_exact = "solutions" not in entries
    form = Sparse(is_exact, distinct=entries["distinct"], flat_precision=entries["flat"])
    rows = sparse_analysis.Fitted(terms, entries["x"], entries["sites"], entries["columns"])
    if not is_exact:
        form = form.replace(draws=entries["draws"])
        rows = rows._replace(solutions=entries["solutions"], errors=entries["sampled"])
    return sparse_analysis.posterior_of(form, rows, entries["groupings"])


def _factorized_again(terms: Terms, x: Array, noise_stds: Array) -> Reduction:
    """Computes the factor that a "BareProcess" has left out, if the device has room for it."""
    rows = x.shape[-2]
    footprint = dense.Dense().footprint(rows, noise_stds.size // rows, len(terms.kernels))
    subject = f"This model's kernel on {rows:,} rows"
    device.require_memory(footprint.working * x.dtype.itemsize, subject, "Load it elsewhere.")
    return _reduction_of_each_member(terms, x, noise_stds)


@compiling.program()
def _reduction_of_each_member(terms: Terms, x: Array, noise_stds: Array) -> Reduction:
    if x.ndim > 2:
        return jax.lax.map(lambda member: dense.reduction_of(*member), (terms, x, noise_stds))
    return dense.reduction_of(terms, x, noise_stds)


def with_latent_term(model: Model, process: Record) -> Model:
    """Returns the model with the latent term that `record_of` has written."""
    entries = process.entries
    of_terms = entries["terms"].entries
    terms = Terms(
        kernels=of_terms["kernels"],
        variances=of_terms["variances"],
        correlations=of_terms.get("correlations"),
        names=of_terms["names"],
        rank=of_terms.get("rank"),
        absorbed=of_terms.get("absorbed", ()),
    )
    terms = terms.for_rows_in(model.x_scaling)
    latent: LatentPosterior
    if process.kind == "LocalProcess":
        latent = _local_posterior(terms, entries)
    elif process.kind == "SparseProcess":
        latent = _sparse_posterior(terms, entries)
    else:
        latent = LatentPosterior(
            terms=terms,
            x=entries["x"],
            weights=entries["weights"],
            coupling=entries["coupling"],
            reduction=_reduction_of(terms, process),
        )
    model = dataclasses.replace(
        model,
        latent=latent,
        offset=entries["offset"],
        noise_correlation=entries.get("correlation"),
        variance_error_factor=entries.get("errors"),
    )
    beside_effects = of_terms.get("beside_effects", False)
    if of_terms["automatic"]:
        model = dataclasses.replace(model, mean_function=_with_final_offset(model.mean_function))
    if of_terms["automatic"] or beside_effects:
        calibration = _calibration_of(entries, model.likelihood, beside_effects)
        model = dataclasses.replace(model, calibration=calibration)
    return model


def _reduction_of(terms: Terms, process: Record) -> Reduction:
    """Undoes `_record_of_form`, for the forms whose posterior is a plain `LatentPosterior`."""
    entries = process.entries
    if process.kind == "BareProcess":
        return _factorized_again(terms, entries["x"], entries["noise"])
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
    if likelihood.has_additive_noise:
        inflation = factor
        sharpness = ones
    else:
        inflation = ones
        sharpness = factor
    return Calibration(
        inflation=inflation,
        sharpness=sharpness,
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
