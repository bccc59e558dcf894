"""The classic networks that Bayesian regularization is compared against."""

from jbrnn.baselines.backpropagation import backprop
from jbrnn.baselines.competition import competitive
from jbrnn.baselines.perceptron_rule import perceptron
from jbrnn.baselines.prediction import predict
from jbrnn.baselines.results import Backprop, Competitive, History, Perceptron
from jbrnn.baselines.sizing import hidden_size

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
