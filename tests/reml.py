"""A mixed model by the textbook's dense formulas, with one row for each observed cell."""

import dataclasses

import numpy as np
from scipy import optimize


@dataclasses.dataclass
class Dense:
    """y is (n, q) with NaN, `design` has the constant, and `kernels` are (n, n) by name."""

    y: np.ndarray
    design: np.ndarray
    kernels: dict

    def __post_init__(self):
        self.y = self.y.reshape(len(self.y), -1)
        self.n, self.q = self.y.shape
        self.seen = ~np.isnan(self.y).ravel()
        self.kernels = self.kernels | {"noise": np.eye(self.n)}
        self.x, self.values = np.kron(self.design, np.eye(self.q)), self.y.ravel()[self.seen]

    def covariance(self, variances, names=None):
        """Between all n q cells."""
        names = names or self.kernels
        return sum(np.kron(self.kernels[name], np.atleast_2d(variances[name])) for name in names)

    def projection(self, variances):
        """REML's P, the fixed effects with their covariance, and the log-likelihood."""
        v, x = self.covariance(variances)[np.ix_(self.seen, self.seen)], self.x[self.seen]
        inverse = np.linalg.inv(v)
        spread = np.linalg.inv(x.T @ inverse @ x)
        p = inverse - inverse @ x @ spread @ x.T @ inverse
        terms = (
            self.values @ p @ self.values + np.linalg.slogdet(v)[1] - np.linalg.slogdet(spread)[1]
        )
        log_likelihood = -(terms + (len(x) - x.shape[1]) * np.log(2 * np.pi)) / 2
        return p, spread @ x.T @ inverse @ self.values, spread, log_likelihood

    def fit(self, rank=None):
        """The variances by BFGS, as free matrices or as `rank` common factors and a diagonal."""
        q, rank = self.q, self.q if rank is None else rank
        unit, shape = np.nanstd(self.y, axis=0)[:, None], (len(self.kernels), q, rank + 1)

        def matrices(flat):
            roots = zip(self.kernels, unit * flat.reshape(shape), strict=True)
            return {k: a[:, 1:] @ a[:, 1:].T + np.diag(a[:, 0] ** 2) for k, a in roots}

        def objective(flat):
            p, _, _, value = self.projection(matrices(flat))
            whole = np.zeros((self.n * q, self.n * q))
            whole[np.ix_(self.seen, self.seen)] = p - np.outer(p @ self.values, p @ self.values)
            whole, slopes = whole.reshape(self.n, q, self.n, q), []
            for kernel, a in zip(self.kernels.values(), unit * flat.reshape(shape), strict=True):
                g = np.einsum("iajb,ij->ab", whole, kernel)
                slopes.append(unit * np.c_[np.diag(g) * a[:, 0], g @ a[:, 1:]])
            return -value, np.ravel(slopes)

        start = np.random.default_rng(0).uniform(0.2, 0.5, shape).ravel()
        best = optimize.minimize(objective, start, jac=True, method="BFGS", options={"gtol": 1e-4})
        return {name: a.squeeze() for name, a in matrices(best.x).items()}

    def blup(self, variances, *names):
        """The sum of these terms in each cell, and its prediction error variance."""
        own, p = self.covariance(variances, names), self.projection(variances)[0]
        cross = own[:, self.seen]
        found = cross @ p @ self.values, np.diag(own) - np.sum(cross @ p * cross, axis=1)
        return [a.reshape(self.n, self.q).squeeze() for a in found]

    def conditional(self, variances):
        """Each cell's mean and deviation given the observed ones, by universal kriging."""
        _, effects, spread, _ = self.projection(variances)
        whole = self.covariance(variances)
        gain = np.linalg.solve(whole[np.ix_(self.seen, self.seen)], whole[self.seen]).T
        left = self.x - gain @ self.x[self.seen]
        variance = np.diag(whole - gain @ whole[self.seen] + left @ spread @ left.T)
        found = gain @ self.values + left @ effects, np.sqrt(abs(variance))
        return [a.reshape(self.n, self.q).squeeze() for a in found]

    def sampling_covariance(self, variances):
        """The inverse average information, and the (name, a, b) of each of its rows."""
        p, moved, entries = self.projection(variances)[0], [], []
        for name in self.kernels:
            for a, b in zip(*np.triu_indices(self.q), strict=True):
                change = np.zeros((self.q, self.q))
                change[a, b] = change[b, a] = 1
                own = self.covariance({name: change}, [name])[np.ix_(self.seen, self.seen)]
                moved.append(own @ p @ self.values)
                entries.append((name, a, b))
        return np.linalg.inv(np.array(moved) @ p @ np.array(moved).T / 2), entries


def genomic(markers, base=slice(None)):
    """M M', centred and scaled to a mean diagonal of 1 over the base's rows."""
    centred = markers - markers[base].mean(axis=0)
    return centred @ centred.T / np.mean(np.sum(centred[base] ** 2, axis=1))
