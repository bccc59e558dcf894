"""The classic networks that Bayesian regularization is compared against."""

from jbrnn.baselines.backpropagation import backprop
from jbrnn.baselines.competition import competitive
from jbrnn.baselines.prediction import predict
from jbrnn.baselines.results import Backprop, Competitive, History, Perceptron
from jbrnn.baselines.sizing import hidden_size
from jbrnn.baselines.thresholds import perceptron

__all__ = [
    "Backprop",
    "Competitive",
    "History",
    "Perceptron",
    "backprop",
    "competitive",
    "hidden_size",
    "perceptron",
    "predict",
]
