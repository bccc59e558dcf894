"""The entry points for Bayesian regularized networks and kernel terms, and the plan of a fit."""

from jbrnn.brnn.cross_validation import CrossValidation, cross_validate
from jbrnn.brnn.evidence import log_evidence
from jbrnn.brnn.fitting import fit
from jbrnn.brnn.objective_function import objective
from jbrnn.brnn.options import Options
from jbrnn.brnn.selection import Selection, select
from jbrnn.brnn.stepping import State, finish, init, step
from jbrnn.brnn.trained import laplace
from jbrnn.inference.history import History
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.posterior.components import Component, components
from jbrnn.posterior.conditioning import condition
from jbrnn.posterior.draws import draw, draw_params
from jbrnn.posterior.effects import Effects, effects
from jbrnn.posterior.imputation import impute
from jbrnn.posterior.left_out import leave_one_out
from jbrnn.posterior.model import Model
from jbrnn.posterior.prediction import predict, predictive
from jbrnn.posterior.summary import summary

__all__ = [
    "Component",
    "CrossValidation",
    "Effects",
    "History",
    "Model",
    "Options",
    "Predictive",
    "Selection",
    "State",
    "components",
    "condition",
    "cross_validate",
    "draw",
    "draw_params",
    "effects",
    "finish",
    "fit",
    "impute",
    "init",
    "laplace",
    "leave_one_out",
    "log_evidence",
    "objective",
    "predict",
    "predictive",
    "select",
    "step",
    "summary",
]
