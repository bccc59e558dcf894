"""Heritabilities of models with a kernel of distances."""

import functools

import jax
import numpy as np
import pytest

import jbrnn
from jbrnn import genetics, kernels
from tests.herds import COUNTS, RECORDS
from tests.reml import Dense, genomic

KEY, MARKERS, MILK = jax.random.key(0), np.nan_to_num(COUNTS[:50]), RECORDS.milk.to_numpy()
TERMS = {"additive": kernels.Linear(), "gaussian": kernels.Gaussian()}


@functools.cache
def fitted(*names, **settings):
    return jbrnn.fit(KEY, MARKERS, MILK, kernel={name: TERMS[name] for name in names}, **settings)


@pytest.mark.parametrize(
    ("names", "asked"),
    [(["gaussian"], "gaussian"), (TERMS, "additive"), (TERMS, ["additive", "gaussian"])],
)
def test_a_heritability_is_gblups_whatever_else_reads_the_markers(names, asked):
    variances = Dense(MILK[:, None], np.ones((50, 1)), {"additive": genomic(MARKERS)}).fit()
    expected = variances["additive"] / sum(variances.values())
    assert genetics.heritability(fitted(*names), asked).value == pytest.approx(expected, abs=5e-3)


def test_the_total_leaves_out_what_all_rows_share():
    model = fitted("gaussian")
    z, centring = model.x_scaling.apply(MARKERS), np.eye(50) - 1 / 50
    matrix = model.variances["gaussian"] * model.kernel["gaussian"].replace(variance=None)(z, z)
    genetic = np.trace(centring @ matrix @ centring) / 50
    expected = genetic / (genetic + model.variances["noise"])
    assert genetics.total_heritability(model, "gaussian").value == pytest.approx(expected)
    values = genetics.values(model, MARKERS, "gaussian")
    assert np.mean(values.value) == pytest.approx(0, abs=1e-9)


def test_inducing_rows_cannot_give_it():
    with pytest.raises(ValueError, match="inducing=False"):
        genetics.heritability(fitted("gaussian", inducing=20), "gaussian")
