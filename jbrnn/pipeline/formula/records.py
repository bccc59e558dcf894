"""A design as JSON, for a model file. The pedigree's arrays are in the engine's model."""

import json
from typing import Any

import numpy as np
import pandas as pd

from jbrnn.brnn import Model
from jbrnn.kernels.groupings import RandomEffects
from jbrnn.pipeline.formula import syntax
from jbrnn.pipeline.formula.coding import CodedTerm
from jbrnn.pipeline.formula.design import Design
from jbrnn.pipeline.formula.fixed_part import FixedPart
from jbrnn.pipeline.formula.kinship import Kinship
from jbrnn.pipeline.formula.levels import Cells
from jbrnn.pipeline.formula.random_part import Grouping, RandomTerm
from jbrnn.pipeline.formula.response import Response
from jbrnn.pipeline.formula.syntax import Term
from jbrnn.pipeline.formula.variables import Variables


def text_of(design: Design) -> str:
    """Returns the JSON. docs/format.md says what each key holds."""

    def names(term: Term) -> list[str]:
        return [variable.name for variable in term]

    def coded(term: CodedTerm) -> dict[str, Any]:
        return {
            "variables": names(term.term),
            "are_factors": term.is_factor,
            "cells": term.cells.table,
            "columns": term.columns,
        }

    def grouping(each: Grouping) -> dict[str, Any]:
        return {
            "factors": names(each.factors),
            "cells": None if each.cells is None else each.cells.table,
            "terms": list(map(coded, each.terms)),
            "blocks": each.blocks,
            "basis": each.basis,
        }

    def random(term: RandomTerm) -> dict[str, Any]:
        animals = None if term.kinship is None else term.kinship.animals
        return {"groupings": list(map(grouping, term.groupings)), "animals": animals}

    fixed = design.fixed
    record = {
        "formula": design.formula.text,
        "family": design.response.family,
        "traits": design.response.traits,
        "classes": design.response.classes,
        "levels": design.variables.levels,
        "constants": design.variables.constants,
        "fixed": list(map(coded, fixed.terms)),
        "scales": fixed.scales,
        "center": fixed.center,
        "basis": fixed.basis,
        "dropped": fixed.dropped,
        "random": list(map(random, design.random)),
        "site": design.site,
        "weights": design.weights,
        "sites": design.site_levels,
        "site_counts": design.site_counts,
        "records": design.records,
        "held": design.held,
        "reml": design.reml,
    }
    return json.dumps(record, separators=(",", ":"), default=lambda values: values.tolist())


def design_of(text: str, model: Model) -> Design:
    """Undoes `text_of`, for the model that was fitted with the design."""
    record = json.loads(text)
    formula = syntax.parse(record["formula"])
    by_name = {variable.name: variable for variable in formula.predictors + formula.groupings}

    def term(names: list[str]) -> Term:
        return tuple(by_name[name] for name in names)

    def coded(each: dict[str, Any]) -> CodedTerm:
        cells = Cells(np.array(each["cells"], int))
        columns = np.array(each["columns"], int)
        return CodedTerm(term(each["variables"]), tuple(each["are_factors"]), cells, columns)

    def grouping(each: dict[str, Any]) -> Grouping:
        return Grouping(
            factors=term(each["factors"]),
            cells=None if each["cells"] is None else Cells(np.array(each["cells"], int)),
            terms=tuple(map(coded, each["terms"])),
            blocks=tuple(each["blocks"]),
            basis=np.array(each["basis"], float),
        )

    def random(each: dict[str, Any], kernel: Any) -> RandomTerm:
        assert isinstance(kernel, RandomEffects)
        kinship = None
        if each["animals"] is not None:
            kinship = Kinship(_index(each["animals"]), kernel.relationships)
        return RandomTerm(tuple(map(grouping, each["groupings"])), kinship)

    center = np.array(record["center"], float)
    fixed = FixedPart(
        has_intercept=formula.fixed.has_intercept,
        terms=tuple(map(coded, record["fixed"])),
        scales=tuple(record["scales"]),
        center=center,
        basis=np.array(record["basis"], float).reshape(len(center), len(center)),
        dropped=tuple(record["dropped"]),
    )
    classes = None if record["classes"] is None else tuple(record["classes"])
    levels = {name: _index(values) for name, values in record["levels"].items()}
    return Design(
        formula=formula,
        response=Response(record["family"], tuple(record["traits"]), classes),
        variables=Variables(levels, record["constants"]),
        fixed=fixed,
        random=tuple(map(random, record["random"], model.terms.kernels)),
        site=record["site"],
        weights=record["weights"],
        site_levels=_index(record["sites"]),
        site_counts=np.array(record["site_counts"], int),
        records=record["records"],
        held=tuple(key if isinstance(key, str) else tuple(key) for key in record["held"]),
        reml=record["reml"],
    )


def _index(values: list[Any]) -> pd.Index:
    return pd.Index(values, object if isinstance(values[0], str) else None)
