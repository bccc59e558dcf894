"""The kinds of record in a file, and their keys.

A *record* is how a file holds one object. Its *kind* stands for the object's class, and each of its
*keys* stands for a field. With `models.py` and `latent_terms.py`, the table here is the format.

A field can be renamed by changing what follows its key. Changing a key needs a new version and a
migration, and the samples in tests/storage say so. Adding a kind or an optional key needs neither.
"""

import dataclasses
from typing import Any, NamedTuple

from jbrnn import baselines, brnn, kernels, likelihoods, priors, upscale, xcm
from jbrnn.core import labels, layout, row_format, scaling, warping
from jbrnn.genetics import herds, markers
from jbrnn.kernels import groupings, modulated, relationships
from jbrnn.latent import block_tree, block_weights, exact_mean, sparse_design, sparse_iteration
from jbrnn.likelihoods import sites
from jbrnn.likelihoods.predictive import compound, counted, exponentiated, mixture, probabilities
from jbrnn.linalg import jacobian
from jbrnn.lm import covariance, dual, iterative, primal
from jbrnn.lsq import solution
from jbrnn.networks import additive, dense, fixed, intercept, network, subset
from jbrnn.posterior import calibration, model
from jbrnn.priors import partition
from jbrnn.storage import formulas


@dataclasses.dataclass(frozen=True)
class Record:
    """A kind, and the values of its keys."""

    kind: str
    entries: dict[str, Any]


class Key(NamedTuple):
    """A key and its field. An optional one is left out where the field has its default."""

    name: str
    field: str
    is_optional: bool


# Keys that several kinds have.
_PREDICTIVE = "mean std outside? layout"
_KERNEL_SETTINGS = "scaled? hold?"
_STATIONARY = f"columns variance? length ard {_KERNEL_SETTINGS}"

# Each kind's class and keys. "key=field" is a key whose field has another name, and "?" marks one
# that is optional.
TABLE: dict[str, tuple[Any, str]] = {
    "VarianceProfile": (calibration.VarianceProfile, "inputs means heights constant known columns"),
    "Ridge": (
        model.LinearAlternative,
        "choice params alpha pull=occam shift covariance prior=partition",
    ),
    "SecondMember": (model.SecondMember, "model weight narrowing held_out_errors"),
    "BlockTree": (block_tree.BlockTree, "directions medians members"),
    "BlockWeights": (block_weights.BlockWeights, "of_rows of_inducing_rows"),
    "ExactMean": (exact_mean.ExactMean, "weights narrowing usual"),
    "Sites": (sites.Sites, "precision shift constant"),
    "LinearKernel": (
        kernels.Linear,
        f"columns variance? center=column_means norm=row_norm {_KERNEL_SETTINGS}",
    ),
    "GaussianKernel": (kernels.Gaussian, _STATIONARY),
    "Matern52Kernel": (kernels.Matern52, _STATIONARY),
    "Matern32Kernel": (kernels.Matern32, _STATIONARY),
    "RationalQuadraticKernel": (kernels.RationalQuadratic, f"{_STATIONARY} alpha"),
    "PeriodicKernel": (kernels.Periodic, f"columns variance? period length {_KERNEL_SETTINGS}"),
    "DeepKernel": (
        kernels.Deep,
        "columns variance? kernel neurons features network params keeps_inputs prior_sd "
        + _KERNEL_SETTINGS,
    ),
    "LaplaceKernel": (kernels.Laplace, _STATIONARY),
    "PiecewiseKernel": (
        kernels.Piecewise,
        f"{_STATIONARY} pieces knots heights learns_heights? factors?",
    ),
    "ModulatedKernel": (
        modulated.Modulated,
        f"columns variance? smooth steps weights has_noise {_KERNEL_SETTINGS}",
    ),
    "ModulatedWeights": (modulated.Weights, "of_inputs of_pieces biases to_features to_logs"),
    "FactorKernel": (kernels.Factor, f"columns variance? {_KERNEL_SETTINGS}"),
    "GivenKernel": (kernels.Given, f"columns variance? matrix rate?=prior_rate {_KERNEL_SETTINGS}"),
    "RelatedKernel": (
        kernels.Related,
        f"columns variance? matrix rate?=prior_rate {_KERNEL_SETTINGS}",
    ),
    "Relationships": (
        relationships.Relationships,
        "parents inbreeding mendelian cohorts genotyped?",
    ),
    "Genotyped": (
        relationships.Genotyped,
        "animals factor pedigree_inverse correction log_det_ratio variances scale shift",
    ),
    "RandomEffectsKernel": (
        groupings.RandomEffects,
        f"columns variance? slots blocks covariance relationships {_KERNEL_SETTINGS}",
    ),
    "ResidualsKernel": (
        groupings.Residuals,
        f"columns variance? sites reml covariance {_KERNEL_SETTINGS}",
    ),
    "Slot": (groupings.Slot, "level covariate"),
    "Groupings": (sparse_design.Layout, "groupings codes"),
    "Grouping": (sparse_design.Grouping, "term slots levels first_node first_slot"),
    "SampledErrors": (sparse_iteration.SampledErrors, "by_level kept log_det_gain log_det_error"),
    "CorrelatedSites": (
        sites.CorrelatedSites,
        "sqrt_precision sqrt_covariance targets constant correlation",
    ),
    "MixedModel": (formulas.FormulaRecord, "model design markers"),
    "SumKernel": (kernels.Sum, f"columns? variance? parts {_KERNEL_SETTINGS}"),
    "ProductKernel": (kernels.Product, f"columns? variance? parts {_KERNEL_SETTINGS}"),
    "GenomicModel": (herds.GenomicModel, "model reference additive?"),
    "Reference": (
        markers.Reference,
        "calls center norm base squares similarity names offset scale? decay",
    ),
    "CentredGaussianKernel": (
        markers.CentredGaussian,
        f"columns variance? base norm mean {_KERNEL_SETTINGS}",
    ),
    "Warped": (warping.Warped, "center scale inner outer"),
    "Logged": (warping.Logged, "center scale ceiling"),
    "Constant": (intercept.Intercept, "outputs"),
    "Zero": (intercept.Zero, "outputs"),
    "Fixed": (fixed.Fixed, "network columns"),
    "WithEffects": (fixed.WithEffects, "network effects"),
    "Broad": (priors.base.Broad, ""),
    "History": (brnn.History, "objective rmse log_evidence alpha beta gamma mu trials validation"),
    "Layout": (layout.Layout, "columns y_is_column classes outputs"),
    "Labels": (labels.Labels, "values type=kind"),
    "Scaling": (scaling.Scaling, "center scale"),
    "Dense": (dense.Dense, "neurons outputs activation output_bias"),
    "Layers": (dense.Layers, "weights biases"),
    "Additive": (additive.Additive, "parts output_bias"),
    "Part": (additive.Part, "name columns network"),
    "Parts": (additive.Parts, "groups bias"),
    "Custom": (network.General, "network outputs rows?=row_format"),
    "Subset": (subset.Subset, "network outputs chosen rows?=row_format"),
    "RowFormat": (row_format.RowFormat, "tree"),
    "LeafFormat": (row_format.LeafFormat, "shape type"),
    "Prior": (partition.Partition, "runs prior?"),
    "Run": (partition.Run, "name shape axes"),
    "Flat": (priors.Flat, ""),
    "Gaussian": (likelihoods.Gaussian, ""),
    "StudentT": (likelihoods.StudentT, "nu"),
    "Bernoulli": (likelihoods.Bernoulli, "k labels"),
    "Categorical": (likelihoods.Categorical, "k labels"),
    "Ordinal": (likelihoods.Ordinal, "k labels"),
    "Poisson": (likelihoods.Poisson, "exposure"),
    "NegativeBinomial": (likelihoods.NegativeBinomial, "exposure"),
    "Heteroscedastic": (likelihoods.Heteroscedastic, ""),
    "Sampled": (iterative.SampledCovariance, "root=inverse_factor"),
    "Updated": (
        covariance.UpdatedCovariance,
        "base whitened=whitened_rows gain root=inverse_factor",
    ),
    "Primal": (primal.PrimalCovariance, "root=inverse_factor"),
    "Dual": (dual.DualCovariance, "root=inverse_factor jacobian precision"),
    "Jacobian": (jacobian.Jacobian, "blocks"),
    "Block": (jacobian.Block, "slopes=sensitivities inputs first=is_first"),
    "Normal": (brnn.Predictive, _PREDICTIVE),
    "Exponentiated": (exponentiated.Exponentiated, f"{_PREDICTIVE} logs=of_logarithm ceiling"),
    "Mixture": (
        mixture.Mixture,
        f"{_PREDICTIVE} centers doubts=output_stds scales=noise_scales noise",
    ),
    "Counted": (counted.Counted, f"{_PREDICTIVE} means sizes"),
    "Compound": (
        compound.Compound,
        f"{_PREDICTIVE} outputs=output_means roots=output_factors betas likelihood targets",
    ),
    "Probabilities": (
        probabilities.Probabilities,
        f"{_PREDICTIVE} logs=log_probs ordered=are_ordered",
    ),
    "CrossValidation": (brnn.CrossValidation, "predictive scores folds status epochs gamma labels"),
    "Selection": (brnn.Selection, "model scores"),
    "Clusters": (
        xcm.Clusters,
        "centers labels inertia sizes status history rounds columns metric? dtype",
    ),
    "Stages": (xcm.History, "epsilon tau gamma objective inertia evaluations"),
    "Backprop": (
        baselines.Backprop,
        "params slope rate loss missed epochs status history x_scaling y_scaling columns "
        "network=mean_function dtype",
    ),
    "Descent": (baselines.History, "loss missed"),
    "Perceptron": (
        baselines.Perceptron,
        "weights threshold missed epochs status columns dtype",
    ),
    "Competitive": (
        baselines.Competitive,
        "centers labels inertia sizes epochs status columns dtype",
    ),
    "Solution": (
        solution.Solution,
        "params cost status steps history stderr covariance residuals noise",
    ),
    "Steps": (solution.History, "cost mu trials"),
    "Filters": (upscale.Filters, "weights counts shrinkage rmse status window"),
}
_KINDS = {cls: kind for kind, (cls, _) in TABLE.items()}

# The keys of the fields that a user's kernel inherits from a built-in one.
_INHERITED: dict[type, dict[str, str]] = {
    kernels.Linear: {"column_means": "_center", "row_norm": "_norm"},
    kernels.Piecewise: {"knots": "_knots", "heights": "_heights"},
    kernels.Given: {"prior_rate": "_rate"},
}


def keys(kind: str) -> list[Key]:
    """Returns the keys of one of the table's kinds."""
    _, entries = TABLE[kind]
    listed = []
    for entry in entries.split():
        key, _, field = entry.partition("=")
        name = key.removesuffix("?")
        listed.append(Key(name, field or name, is_optional=key != name))
    return listed


def keys_of_class(cls: Any) -> dict[str, str]:
    """Returns the key of each field of a user's part, dataclass or named tuple."""
    if issubclass(cls, tuple):
        return {name: name for name in cls._fields}
    by_field = {field.name: field.name for field in dataclasses.fields(cls) if field.init}
    for base, inherited in _INHERITED.items():
        if issubclass(cls, base):
            by_field |= inherited
    return by_field


def entries_of_registered(value: Any) -> dict[str, Any]:
    """Returns the entries of an object of a user's class, by key.

    A kernel's settings are left out at their defaults, as those of the built-in kernels are.
    """
    cls = type(value)
    entries = {key: getattr(value, field) for field, key in keys_of_class(cls).items()}
    if isinstance(value, kernels.Kernel):
        for name in ("scaled", "hold"):
            if _is_default(cls, name, entries[name]):
                del entries[name]
    return entries


def record_of(value: Any) -> Record | None:
    """Returns a value's record, if it is of one of the table's kinds."""
    kind = _KINDS.get(type(value))
    if kind is None:
        return None
    entries = {}
    for key in keys(kind):
        content = getattr(value, key.field)
        if not (key.is_optional and _is_default(type(value), key.field, content)):
            entries[key.name] = content
    return Record(kind, entries)


def value_of(record: Record) -> Any:
    """Undoes `record_of`."""
    cls, _ = TABLE[record.kind]
    fields = {}
    for key in keys(record.kind):
        if key.name in record.entries or not key.is_optional:
            fields[key.field] = record.entries[key.name]
    return cls(**fields)


def _is_default(cls: Any, field: str, content: Any) -> bool:
    if issubclass(cls, tuple):
        default = cls._field_defaults.get(field)
    else:
        default = getattr(cls, field, None)
    if default is None:
        return content is None
    return content == default


def present(**optional: Any) -> dict[str, Any]:
    """Returns those of a record's optional entries that are not None."""
    return {key: value for key, value in optional.items() if value is not None}
