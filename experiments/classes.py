"""Held-out log loss on classes, beside penalised linear models that share no code with jbrnn."""

import argparse
import warnings

import numpy as np
import scipy
from sklearn import linear_model, model_selection, pipeline, preprocessing

import jbrnn
from experiments import harness
from jbrnn.likelihoods import Bernoulli, Categorical, Ordinal


def logistic(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """scikit-learn's logistic regression, with its penalty chosen by five inner folds."""
    search = linear_model.LogisticRegressionCV(Cs=20, scoring="neg_log_loss", max_iter=2000)
    with warnings.catch_warnings(action="ignore"):  # It announces changes to its defaults.
        model = pipeline.make_pipeline(preprocessing.StandardScaler(), search).fit(x, y)
    return model.predict_proba(new)


def ordered_probit(x: np.ndarray, y: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """The thresholds and weights w that minimise penalty |w|^2 less the log-likelihood."""
    k, rows = y.max() + 1, np.arange(len(y))
    # Along these directions the objective is nearly round, which L-BFGS needs to be quick.
    sizes, directions = np.linalg.eigh(x.T @ x)
    basis = directions / np.sqrt(sizes + 2 * penalty)
    sides = np.eye(k + 1)[y + 1] - np.eye(k + 1)[y]

    def unpack(free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.cumsum(np.r_[free[0], np.exp(free[1 : k - 1])]), basis @ free[k - 1 :]

    def objective(free: np.ndarray) -> tuple[float, np.ndarray]:
        thresholds, weights = unpack(free)
        edges = _edges(thresholds, x @ weights)
        own = _between(edges)[rows, y]
        slopes = sides * scipy.stats.norm.pdf(edges) / own[:, None]
        by_gap = np.cumsum(slopes.sum(axis=0)[-2:0:-1])[::-1] * np.r_[1, np.diff(thresholds)]
        gradient = np.r_[-by_gap, (slopes.sum(axis=1) @ x + 2 * penalty * weights) @ basis]
        return penalty * weights @ weights - np.log(own).sum(), gradient

    start = np.zeros(k - 1 + x.shape[1])
    found = scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", tol=1e-10)
    return unpack(found.x)


def probit(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Ordered probit regression by SciPy, with its penalty chosen by five inner folds."""

    def probs(x: np.ndarray, y: np.ndarray, new: np.ndarray, penalty: float) -> np.ndarray:
        thresholds, weights = ordered_probit(x, y, penalty)
        return _between(_edges(thresholds, new @ weights))

    def inner_loss(penalty: float) -> float:
        splits = model_selection.KFold(5, shuffle=True, random_state=0).split(x)
        held = (probs(x[a], y[a], x[b], penalty)[np.arange(len(b)), y[b]] for a, b in splits)
        return -np.log(np.concatenate(list(held))).mean()

    x, new = map(preprocessing.StandardScaler().fit(x).transform, (x, new))
    return probs(x, y, new, min(np.logspace(-1, 4, 11), key=inner_loss))


def _edges(thresholds: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return np.r_[-np.inf, thresholds, np.inf] - scores[:, None]


def _between(edges: np.ndarray) -> np.ndarray:
    return np.maximum(np.diff(scipy.special.ndtr(edges)), 1e-300)


CASES = {
    "leaf-spot": (Ordinal(), probit, None),
    "breast-cancer": (Bernoulli(), logistic, None),
    "digits": (Categorical(), logistic, 16),
}


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--cases", CASES)


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.cases):
        (likelihood, peer, neurons), table = CASES[name], run.table(name)
        codes, peers = np.unique(table.y, return_inverse=True)[1], np.empty(len(table.y))
        for train, test in table.splits():
            probs = peer(table.x[train], codes[train], table.x[test])
            peers[test] = -np.log(probs[np.arange(len(test)), codes[test]])
        shared = {"folds": table.folds(), "likelihood": likelihood}
        for settings in run.some(
            [{"neurons": ()}, *({"neurons": neurons, "members": m} for m in (1, 4))]
        ):
            result = jbrnn.cross_validate(run.key(), table.x, table.y, **shared, **settings)
            losses = -np.asarray(result.predictive.log_prob(table.y))
            row = {
                "Case": name,
                "Settings": str(settings),
                "Log loss": losses.mean(),
                "Penalised linear": peers.mean(),
                "Standard error of the difference": scipy.stats.sem(losses - peers),
                "Accuracy, %": 100 * np.mean(result.predictions == table.y),
            }
            run.record("Classes", row)


if __name__ == "__main__":
    harness.main("classes")
