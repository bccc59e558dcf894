"""The fits with kernel terms whose checkpoints are kept in format1/kernels, one for each form.

The release of format 1 ran each of them, with `checkpoint=` and on one device, until it had passed
the given epoch. It kept the predictions of the unbroken fits in `predictions.json`.
"""

import numpy as np

import jbrnn
from jbrnn import kernels
from jbrnn.likelihoods import Bernoulli, Ordinal, Poisson, StudentT
from tests.cases import sample

X, Y = sample(rows=49)
GRADES = np.digitize(Y, [0, 0.7])
COUNTS = np.random.default_rng(0).poisson(np.exp(1 + Y)) * 1.0
TRAITS = np.column_stack([Y, X[:, 2] - Y + np.random.default_rng(1).normal(0, 0.3, len(Y))])
SMOOTH = {"kernel": kernels.Matern52()}
BESIDE_A_NETWORK = SMOOTH | {"neurons": 2, "options": jbrnn.Options(epochs=25)}

# By name: the targets, the settings, and the epoch to cut the fit off at.
FITS = {
    "dense": (Y, SMOOTH, 3),
    "network": (Y, BESIDE_A_NETWORK | {"validation": (X[:9], Y[:9])}, 3),
    "automatic": (Y, {"kernel": "auto", "options": jbrnn.Options(epochs=25)}, 3),
    "ordinal": (GRADES, SMOOTH | {"likelihood": Ordinal()}, 4),
    "student": (Y, SMOOTH | {"likelihood": StudentT()}, 4),
    "counts": (COUNTS, SMOOTH | {"likelihood": Poisson()}, 4),
    "traits": (TRAITS, SMOOTH, 2),
    "kronecker": (TRAITS, {"kernel": kernels.Linear()}, 2),
    "inducing": (Y, BESIDE_A_NETWORK | {"inducing": 10, "members": 2}, 3),
    "variational": (Y > 0.3, SMOOTH | {"inducing": 10, "likelihood": Bernoulli()}, 2),
}
