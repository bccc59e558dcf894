"""The markers' effects and tests in a formula's fit."""

import numpy as np

from jbrnn.brnn import Model
from jbrnn.genetics import marker_tests
from jbrnn.pipeline.formula import effects
from jbrnn.pipeline.formula.design import Design


def tables(design: Design, model: Model) -> dict[str, dict[str, object]]:
    """Returns the columns of a table of markers for each grouping that has genotypes."""
    by_grouping = {}
    groupings = effects.posterior_of(model).equations.layout.groupings
    for term, grouping in zip(design.random, groupings, strict=False):
        if term.kinship is None or term.kinship.reference is None:
            continue
        tests = marker_tests.in_single_step(model, grouping, term.kinship.reference)
        # The engine's first coefficient is the formula's only where the basis mixes in no other.
        first_row = term.basis[0]
        factor = np.nan if first_row[1:].any() else first_row[0]
        by_grouping[term.groupings[0].name] = {
            "marker": term.kinship.reference.names,
            "effect": factor * tests.effect,
            "sd": factor * tests.sd,
            "z": np.sign(factor) * tests.z,
            "p": np.sign(factor) * tests.p,
        }
    return by_grouping
