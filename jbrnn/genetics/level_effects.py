"""The posterior of all levels of one grouping in a sparse model, with the fixed effects' part."""

import dataclasses

import jax
from jax import Array

from jbrnn.brnn import Model
from jbrnn.latent.reduction import SolvedReduction
from jbrnn.latent.sparse_design import Grouping
from jbrnn.latent.sparse_iteration import Iterated
from jbrnn.latent.sparse_posterior import SparsePosterior
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.runtime import compiling, tuning


@compiling.program("grouping", tuning=tuning.BRIEF)
def of(member: Model, grouping: Grouping) -> tuple[Array, Array]:
    """Returns the levels' means, (L, k q), and their covariances, in scaled units."""
    assert isinstance(member.latent, SparsePosterior)
    mean, covariance, jacobian = member.latent.of_grouping(grouping)
    return mean, covariance + member.covariance.of_outputs(Jacobian.of(jacobian))


def with_errors(member: Model, key: Array) -> Model:
    """Returns the model with any errors that a Monte Carlo fit has left for later."""
    latent = member.latent
    assert isinstance(latent, SparsePosterior)
    factorization = latent.factorization
    if not isinstance(factorization, Iterated) or factorization.errors is not None:
        return member
    errors, log_evidence = _errors(factorization, member.log_evidence, key)
    reduction = SolvedReduction(factorization.replace(errors=errors))
    latent = dataclasses.replace(latent, reduction=reduction)
    return dataclasses.replace(member, latent=latent, log_evidence=log_evidence)


@compiling.program(tuning=tuning.NETWORKS)
def _errors(factorization: Iterated, log_evidence: Array, key: Array) -> tuple[object, Array]:
    errors = factorization.with_errors(jax.random.fold_in(key, 1)).errors
    assert errors is not None
    return errors, log_evidence - errors.log_det_gain / 2
