"""Bayesian regularized networks, and the pieces that a fit is made of."""

from jbrnn.brnn.fitting import finish, fit, init, step
from jbrnn.brnn.loop import State
from jbrnn.brnn.loss import objective
from jbrnn.brnn.model import History, Model
from jbrnn.brnn.options import Options
from jbrnn.brnn.posterior import Predictive, predict, predictive
from jbrnn.brnn.report import summary

__all__ = [
    "History",
    "Model",
    "Options",
    "Predictive",
    "State",
    "finish",
    "fit",
    "init",
    "objective",
    "predict",
    "predictive",
    "step",
    "summary",
]
