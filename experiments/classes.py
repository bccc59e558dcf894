"""Held-out log loss on classes, beside penalised linear models that share no code with jbrnn."""

import argparse
import warnings

import jax
import numpy as np
import scipy
from sklearn import linear_model, model_selection, pipeline, preprocessing

import jbrnn
from experiments import data, report
from jbrnn.likelihoods import Bernoulli, Categorical, Ordinal


def logistic(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """scikit-learn's logistic regression, with its penalty chosen by five inner folds."""
    search = linear_model.LogisticRegressionCV(Cs=20, scoring="neg_log_loss", max_iter=2000)
    with warnings.catch_warnings(action="ignore"):  # It announces changes to its defaults.
        model = pipeline.make_pipeline(preprocessing.StandardScaler(), search).fit(x, y)
    return model.predict_proba(new)


def probit(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Ordered probit regression by SciPy, with its penalty chosen by five inner folds."""
    scaled, k = preprocessing.StandardScaler().fit(x).transform, y.max() + 1

    def edges(free: np.ndarray, x: np.ndarray) -> np.ndarray:
        cuts = np.cumsum(np.r_[free[0], np.exp(free[1 : k - 1])])
        return np.r_[-np.inf, cuts, np.inf] - (x @ free[k - 1 :])[:, None]

    def probs(free: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.maximum(np.diff(scipy.special.ndtr(edges(free, x))), 1e-300)

    def solve(x: np.ndarray, y: np.ndarray, penalty: float) -> np.ndarray:
        def objective(free: np.ndarray) -> tuple[float, np.ndarray]:
            own, weights = probs(free, x)[np.arange(len(y)), y], free[k - 1 :]
            sides = np.eye(k + 1)[y + 1] - np.eye(k + 1)[y]
            slopes = sides * scipy.stats.norm.pdf(edges(free, x)) / own[:, None]
            by_gap = (
                np.cumsum(slopes.sum(axis=0)[-2:0:-1])[::-1] * np.r_[1, np.exp(free[1 : k - 1])]
            )
            gradient = np.r_[-by_gap, slopes.sum(axis=1) @ x + 2 * penalty * weights]
            return penalty * weights @ weights - np.log(own).sum(), gradient

        start = np.zeros(k - 1 + x.shape[1])
        return scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B").x

    def inner_loss(penalty: float) -> float:
        splits = model_selection.KFold(5, shuffle=True, random_state=0).split(x)
        held = (probs(solve(x[a], y[a], penalty), x[b])[np.arange(len(b)), y[b]] for a, b in splits)
        return -np.log(np.concatenate(list(held))).mean()

    x = scaled(x)
    return probs(solve(x, y, min(np.logspace(0, 4, 9), key=inner_loss)), scaled(new))


CASES = {
    "leaf-spot": (data.leaf_spot, Ordinal(), probit, None),
    "breast-cancer": (data.breast_cancer, Bernoulli(), logistic, None),
    "digits": (data.digits, Categorical(), logistic, 16),
}


def compare(name: str) -> None:
    load, likelihood, peer, neurons = CASES[name]
    table = load()
    codes, peers = np.unique(table.y, return_inverse=True)[1], np.empty(len(table.y))
    for train, test in table.splits():
        probs = peer(table.x[train], codes[train], table.x[test])
        peers[test] = -np.log(probs[np.arange(len(test)), codes[test]])

    def cell(**settings: object) -> str:
        shared = {"folds": table.folds(), "likelihood": likelihood}
        result = jbrnn.cross_validate(jax.random.key(0), table.x, table.y, **shared, **settings)
        losses = -np.asarray(result.predictive.log_prob(table.y))
        gap = f"{np.mean(losses - peers):+.4f} ± {scipy.stats.sem(losses - peers):.4f}"
        return f"{losses.mean():.4f} ({gap}), {np.mean(result.predictions == table.y):.1%}"

    ours = cell(neurons=()), cell(neurons=neurons), cell(neurons=neurons, members=4)
    report.row(name, f"{peers.mean():.4f}", *ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    report.header("Case", "Penalised linear", "`neurons=()`", "Network", "`members=4`")
    for name in arguments.cases:
        compare(name)
    print(f"\n{report.hardware()}")


if __name__ == "__main__":
    main()
