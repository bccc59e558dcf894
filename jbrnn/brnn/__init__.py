"""Bayesian regularized networks, and the pieces that a fit is made of."""

from jbrnn.brnn.fitting import fit
from jbrnn.brnn.loss import objective
from jbrnn.brnn.model import History, Model
from jbrnn.brnn.options import Options
from jbrnn.brnn.posterior.components import Component, components
from jbrnn.brnn.posterior.conditioning import condition
from jbrnn.brnn.posterior.distributions import Predictive
from jbrnn.brnn.posterior.draws import draw, draw_params
from jbrnn.brnn.posterior.effects import Effects, effects
from jbrnn.brnn.posterior.imputation import impute
from jbrnn.brnn.posterior.prediction import predict
from jbrnn.brnn.posterior.predictive import predictive
from jbrnn.brnn.report import summary
from jbrnn.brnn.selection.candidates import Selection, leave_one_out, select
from jbrnn.brnn.selection.folds import CrossValidation, cross_validate
from jbrnn.brnn.stepping import State, finish, init, step
from jbrnn.brnn.trained import laplace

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
    "objective",
    "predict",
    "predictive",
    "select",
    "step",
    "summary",
]
