"""Writes the current format's missing samples: `python -m tests.storage.samples`.

A released sample is never written again. Each has what it predicted among its notes.
"""

import dataclasses
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jbrnn
from jbrnn import baselines, genetics, kernels, likelihoods, mixed, upscale
from jbrnn.core.packed_calls import packed
from jbrnn.genetics import single_step
from jbrnn.genetics.herds import GenomicModel
from jbrnn.genetics.markers import Reference
from jbrnn.likelihoods import Bernoulli, Categorical, Ordinal, StudentT
from jbrnn.storage import archive
from tests.cases import sample
from tests.markov import Markov
from tests.parts import MeanField, Periodic, Poisson, Projection, Sparse, Wrapped

FOLDER = pathlib.Path(__file__).parent
X, Y = sample(rows=12)
CODED = np.c_[X, np.arange(12) % 3]
CUBES = X.reshape(12, 3, 1)
FRAME = pd.DataFrame(X, columns=["a", "=b", "ç"])
PLOTS = FRAME.assign(
    y=Y, line=list("pqrs") * 3, site=np.arange(12) // 6, animal=np.arange(12) % 3 + 1
)
PEDIGREE = {"animal": [1, 2, 3], "sire": [0, 0, 1], "dam": [0, 0, 2]}
CODE = {
    "network": jbrnn.Network(
        init=lambda key, x: {"w": jnp.zeros(x.shape[1]), "b": [jnp.zeros(())]},
        apply=lambda params, x: jnp.tanh(x.reshape(len(x), -1) @ params["w"]) + params["b"][0],
    ),
    "activation": jnp.arctan,
}


def answers(result):
    """What a user sees of a result."""
    if isinstance(result, jbrnn.xcm.Clusters):
        return [jbrnn.xcm.predict(result, X), result.centers, result.inertia]
    if isinstance(result, GenomicModel):
        return answers(result.on_markers())
    if isinstance(result, mixed.MixedModel):
        tables = result.predictive(PLOTS), result.fixed, *result.random.values()
        return [np.array(result.log_likelihood), *(table.to_numpy() for table in tables)]
    if isinstance(result, jbrnn.Solution):
        return jax.tree.leaves(result)
    if isinstance(result, jbrnn.Selection):
        return [result.scores, *answers(result.model)]
    if isinstance(result, jbrnn.CrossValidation):
        return [result.scores["log_loss"], *answers(result.predictive)]
    if isinstance(result, jbrnn.Model):
        x = X[:3] / 2 if result.x_scaling.scale.shape[-1] == 3 else CODED[:3]
        x = x[:, :1] if result.inputs == 1 else x
        x = CUBES[:3] if getattr(result.mean_function, "row_format", None) else x
        return [result.log_evidence, *answers(jbrnn.predictive(result, x))]
    if isinstance(result, baselines.results.Baseline):
        return [baselines.predict(result, X), result.epochs]
    if isinstance(result, upscale.Filters):
        return [upscale.apply(result, 100 + 100 * X), result.shrinkage]
    return [result.mean, result.std]


def line(p, row):
    return p["levels"] + p["slope"] * row[0] - row[1]


def results():
    key, grades = jax.random.key(0), np.array(["low", "mid", "high"])[np.arange(12) % 3]
    short = {"options": jbrnn.Options(epochs=8)}

    def fit(x, y, **settings):
        return jbrnn.fit(key, x, y, **short, **settings)

    both = pd.DataFrame({"u": Y, "v": X[:, 2] + Y})
    model = fit(FRAME, Y, neurons=1, prior="input", validation=(FRAME, Y))
    yield "primal", model
    yield "normal", jbrnn.predictive(model, X)
    yield "dual", fit(X.astype("f4"), Y.astype("f4"), neurons=(3, 2), activation=jnp.arctan)
    yield "groups", fit(X, both, groups={"a/": [0], "b": [1, 2]}, neurons=1, likelihood=StudentT(3))
    yield "custom", fit(X, Y > 0, network=CODE["network"], likelihood=Bernoulli(), members=2)
    yield (
        "r",
        jbrnn.compat.brnn_ordinal(key, X, np.arange(12) % 3 / 2, epochs=8, likelihood=Ordinal()),
    )
    settings = {"likelihood": Categorical(), "neurons": (), **short}
    yield "selection", jbrnn.select(key, X, grades, candidates=[{}], **settings)
    yield "folds", jbrnn.cross_validate(key, X, grades, folds=list("ab" * 6), **settings)
    yield "mixture", jbrnn.predictive(fit(X, Y, neurons=(), members=2), X)
    yield "unscaled", fit(X, Y, neurons=(), prior="none", standardize=False)
    custom = {"likelihood": Poisson(), "prior": Sparse(0.5), "solver": MeanField()}
    model = fit(X, np.arange(12) % 4, neurons=1, **custom)
    yield "registered", model
    yield "compound", jbrnn.predictive(model, X)
    model = fit(X, np.exp(3 * Y), kernel="auto", standardize="robust", neurons=1)
    yield "automatic", model
    yield "exponentiated", jbrnn.predictive(model, X)
    x, noise = sample(rows=80, noise=1, function=lambda x: 0)
    uneven = x[:, 1] + np.where(x[:, 0] > 0, 1, 0.05) * noise
    yield "profile", fit(x, uneven, kernel="auto", neurons=())
    terms = {
        "sum": kernels.Gaussian() + kernels.Laplace(ard=True),
        "product": Periodic() * kernels.Factor(column=3),
        "given": kernels.Given(np.eye(3) + 1, column=3),
    }
    yield "inducing", fit(CODED, Y, kernel=terms, inducing=7)
    seen = np.arange(24).reshape(12, 2) % 5 > 0
    yield "traits", fit(CODED, both, kernel=kernels.Factor(column=3), fixed=[0], observed=seen)
    yield "spectral", fit(X, both, kernel=kernels.Linear(), rank=1)
    reference, matrices = Reference.of(
        packed(X.T.round() + 1), np.arange(12) < 10, ("a", "b", "c"), -1.0
    )
    terms = {name: kernels.Given(matrix, column=0) for name, matrix in matrices.items()}
    saved = GenomicModel(fit(np.arange(10), Y[:10], kernel=terms), reference)
    yield "genomic", saved
    additive = fit(np.arange(10), Y[:10], kernel={"additive": terms["additive"]})
    yield "breeding", GenomicModel.of(saved.model, reference, additive)
    yield "markers", saved.on_markers()
    counts, exposed = np.arange(12) % 4, np.c_[X, CODED[:, 3] + 1]
    model = fit(exposed, counts, neurons=1, likelihood=likelihoods.NegativeBinomial(exposure=3))
    yield "counts", jbrnn.condition(model, exposed[:2], counts[:2])
    yield "counted", jbrnn.predictive(model, exposed)
    yield (
        "iterative",
        fit(X, counts, neurons=1, likelihood=likelihoods.Poisson(), solver="iterative"),
    )
    model = fit(X, Y, neurons=1, likelihood=likelihoods.Heteroscedastic(), solver="dual")
    yield "conditioned", jbrnn.condition(model, X[:2], Y[:2])
    params = {"w": X[0], "b": [np.ones(())]}
    yield "subset", jbrnn.laplace(CODE["network"], params, X, Y, subset="w")
    x, noise = sample(rows=40, noise=0.1, function=lambda x: 0)
    close = np.c_[x[:, 0], x[:, 0] + x[:, 1] / 1000, x[:, 2]]
    yield "ridge", jax.jit(lambda y: jbrnn.fit(key, close, y, neurons=1))(x[:, 1] + noise)
    yield "beaten", jbrnn.fit(key, close, x[:, 1] + noise, neurons=1)
    yield "unbeaten", fit(X, Y, neurons=1)
    yield "filtered", fit(X[:, 0], Y, kernel=kernels.Laplace(), form=Markov())
    terms = {
        "deep": kernels.Deep(kernels.Matern32(), neurons=2, features=1, keeps_inputs=False),
        "custom": kernels.Deep(kernels.RationalQuadratic(), network=CODE["network"]),
        "season": kernels.Periodic(2.0, hold="period") * Projection(X[:3, :1], scaled=False),
        "inner": Wrapped(kernels.Gaussian(1.0, columns=[0]) + kernels.Linear()),
    }
    model = fit(X, Y, kernel=terms, intercept=False)
    yield "fields", jbrnn.condition(model, X[:1] / 3, Y[:1], capacity=3)
    yield "cubes", jbrnn.laplace(CODE["network"], params, CUBES, Y)
    x, y = sample(rows=24, noise=0.02, function=lambda x: np.tanh(4 * x.sum(axis=1)))
    form = jbrnn.latent.Local(block=12, inducing=4, exact=True, steps=4, batch=1, sample=16)
    model = jbrnn.fit(key, x, y, kernel="auto", form=form)
    second = dataclasses.replace(model.second, weight=jnp.asarray(0.5))
    yield "local", dataclasses.replace(model, second=second)
    x, y = sample(rows=513, inputs=1, function=lambda x: np.sin(3 * x[:, 0]))
    yield "bare", fit(x, y, kernel=kernels.Laplace())
    _, related = genetics.relationships(*PEDIGREE.values())
    related = single_step.with_genotypes(related, np.arange(2), jnp.array([[1, -0.5], [-0.5, 1]]))
    form = jbrnn.latent.Sparse(exact=False)
    yield "sampled", fit(CODED, X[:, :2], kernel=kernels.Related(related, column=3), form=form)
    formula = "y ~ scale(a) + factor(site) + (`=b` || line) + (1 | animal)"
    held = {"line": np.diag([0.2, 0.1]), "animal": 0.3}  # At 0, the answers would be rounding.
    pedigree = {"animal": PEDIGREE}
    yield "formula", mixed.fit(formula, PLOTS, pedigree=pedigree, residual="site", variances=held)
    lines = {"levels": np.zeros(3), "slope": 0.0}
    given = {"rows": (X[:, 0], Y), "index": {"levels": np.arange(12) % 3}, "noise": "learn"}
    yield "solution", jbrnn.least_squares(line, lines, **given, steps=12)
    yield "clusters", jbrnn.xcm.fit(key, FRAME, 3)
    yield "directions", jbrnn.xcm.fit(key, X, 3, metric="cosine", options=jbrnn.xcm.Options.quick())
    yield "backprop", baselines.backprop(key, FRAME, both, neurons=2, slope=2, epochs=8)
    yield "backprop-custom", baselines.backprop(key, X, Y, network=CODE["network"], epochs=8)
    yield "perceptron", baselines.perceptron(FRAME, Y > 0)
    yield "competitive", baselines.competitive(key, FRAME, 3)
    yield "filters", upscale.fit(np.float32(100 + 100 * X.reshape(6, 6)), window=3)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    folder = FOLDER / f"format{archive.VERSION}"
    folder.mkdir(exist_ok=True)
    for name, result in results():
        path = folder / f"{name}.npz"
        if not path.exists():
            notes = {"answers": [np.asarray(a).tolist() for a in answers(result)]}
            jbrnn.save(path, result, notes=notes)
