"""scikit-learn's regressors, each given the training rows and asked for new ones.

Each returns its predictions and, where it has them, their standard deviations.
"""

import warnings

import numpy as np
from sklearn import ensemble, gaussian_process, neural_network
from sklearn.gaussian_process import kernels
from sklearn.preprocessing import StandardScaler

Prediction = tuple[np.ndarray, np.ndarray | None]


def process(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Prediction:
    """A Gaussian process with a length for each input. Its kernel is tuned on up to 1,000 rows."""
    scaled = StandardScaler().fit(x).transform
    kernel = 1.0 * kernels.RBF(np.ones(x.shape[1])) + kernels.WhiteKernel(0.1)
    some = np.random.default_rng(0).permutation(len(y))[:1000]
    model = gaussian_process.GaussianProcessRegressor(kernel, normalize_y=True)
    with warnings.catch_warnings(action="ignore"):  # An unused input's length meets its bound.
        model.fit(scaled(x[some]), y[some])
    model.set_params(kernel=model.kernel_, optimizer=None).fit(scaled(x), y)
    return model.predict(scaled(new), return_std=True)


def perceptron(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Prediction:
    """Two layers of 64 rectifiers, trained by Adam and stopped on a tenth of the rows."""
    scaled = StandardScaler().fit(x).transform
    model = neural_network.MLPRegressor(
        hidden_layer_sizes=(64, 64),
        batch_size=64,
        early_stopping=True,
        n_iter_no_change=50,
        tol=0,
        max_iter=5000,
        random_state=0,
    )
    model.fit(scaled(x), (y - y.mean()) / y.std())
    return y.mean() + y.std() * model.predict(scaled(new)), None


def boosting(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Prediction:
    """A thousand trees of depth 5, each grown on 70% of the rows."""
    model = ensemble.GradientBoostingRegressor(
        n_estimators=1000, learning_rate=0.05, max_depth=5, subsample=0.7, random_state=0
    )
    return model.fit(x, y).predict(new), None
