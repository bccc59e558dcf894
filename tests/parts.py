"""Parts as a user would write them: the manual's, and some that take other paths."""

import ast
import dataclasses
import re

import jax
import jax.numpy as jnp
from jax.scipy import special, stats

import jbrnn
from jbrnn import lm
from jbrnn.likelihoods import Likelihood
from tests.cases import ROOT

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)


def _from_the_manual(*names):
    kinds = ast.Import, ast.ImportFrom, ast.ClassDef
    body = [node for node in ast.parse("\n".join(EXAMPLES)).body if isinstance(node, kinds)]
    exec(compile(ast.Module(body, []), "extending.md", "exec"), found := {"__name__": __name__})
    return (found[name] for name in names)


Poisson, Diagonal, ConjugateGradient, SmallGradient, Sparse, Decay = _from_the_manual(
    "Poisson", "Diagonal", "ConjugateGradient", "SmallGradient", "Sparse", "Decay"
)
jbrnn.storage.register(Sparse)


class Normal(Likelihood):
    learns_beta = True

    def log_prob(self, y, f, noise):
        return stats.norm.logpdf(y, f, (2 * noise.beta) ** -0.5)

    def mean(self, f, noise):
        return f


@dataclasses.dataclass(frozen=True)  # Not needed, but people will write it.
class Gamma(Likelihood):
    shape: float = 5.0

    def log_prob(self, y, f, noise):
        k = self.shape
        return k * (jnp.log(k * y) - f - y * jnp.exp(-f)) - jnp.log(y) - special.gammaln(k)

    def mean(self, f, noise):
        return jnp.exp(f)


class Heteroscedastic(Likelihood):
    def outputs(self, columns):
        return 2

    def log_prob(self, y, f, noise):
        return stats.norm.logpdf(y[0], f[0], jnp.exp(f[1]))

    def mean(self, f, noise):
        return f[0]


@jbrnn.storage.register
class Variances(lm.Covariance):
    values: jax.Array

    def matvec(self, vector):
        return self.values * vector

    def sample(self, key):
        return self.values**0.5 * jax.random.normal(key, self.values.shape, self.values.dtype)


class MeanField(lm.Solver):
    """Its posterior has H's diagonal alone."""

    def invert(self, linearization, precision):
        squares = linearization.diagonal() - linearization.precision
        total = squares + precision
        return lm.Inverse(Variances(1 / total), squares / total, jnp.log(total / precision).sum())


@jbrnn.storage.register
class Periodic(jbrnn.kernels.Kernel):
    period: float = 2.0

    def evaluate(self, a, b):
        return jnp.exp(-jnp.sum(jnp.sin(jnp.pi * (a - b) / self.period) ** 2))


@jbrnn.storage.register
class Projection(jbrnn.kernels.Kernel):
    w: jax.Array = jbrnn.kernels.field(positive=False, prior_sd=1.0)

    def evaluate(self, a, b):
        return jnp.exp(-jnp.sum(((a - b) @ self.w) ** 2))


@jbrnn.storage.register
class Wrapped(jbrnn.kernels.Kernel):
    base: jbrnn.kernels.Kernel

    def evaluate(self, a, b):
        return self.base.between(a, b)
