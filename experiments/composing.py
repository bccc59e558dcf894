"""The log evidence with its gradient beside tinygp and GPJax, and gradients through whole fits.

A peer that is not installed is left out. All take the same Matern kernel with a length for each of
8 inputs, and the gradient is in x, the lengths, the variance and the noise.
"""

import argparse
import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jbrnn
from experiments import harness, timing
from experiments.latent import table
from jbrnn import kernels, likelihoods


def by_jbrnn(point, y):
    x, lengths, variance, noise = point
    return jbrnn.log_evidence(variance * kernels.Matern52(lengths), x, y, noise=noise)


def by_tinygp(point, y):
    import tinygp

    x, lengths, variance, noise = point
    kernel = variance * tinygp.kernels.Matern52(distance=tinygp.kernels.L2Distance())
    return tinygp.GaussianProcess(kernel, x / lengths, diag=noise).log_probability(y)


def by_gpjax(point, y):
    import gpjax

    x, lengths, variance, noise = point
    kernel = gpjax.kernels.Matern52(lengthscale=lengths, variance=variance)
    prior = gpjax.gps.Prior(kernel=kernel, mean_function=gpjax.mean_functions.Zero(), jitter=0.0)
    likelihood = gpjax.likelihoods.Gaussian(obs_stddev=jnp.sqrt(noise))
    return gpjax.objectives.conjugate_mll(prior * likelihood, gpjax.Dataset(x, y[:, None]))


LIBRARIES = {"jbrnn": by_jbrnn, "tinygp": by_tinygp, "gpjax": by_gpjax}
CONVERGED = 1e-11  # The tolerance of the fits whose finite differences are the reference.
FITS = {
    "Numbers, one length": {"kernel": kernels.Matern52()},
    "Numbers, 8 lengths": {"kernel": kernels.Matern52(ard=True)},
    "Two classes": {"kernel": kernels.Matern52(), "likelihood": likelihoods.Bernoulli()},
}


def evidences(run: harness.Run, rows: int) -> None:
    x, y = table(np.random.default_rng(0), rows)
    arrays = (x, np.linspace(1, 2, 8), 1.5, 0.05), y
    point, y = jax.tree.map(lambda a: jnp.asarray(a, run.flags.dtype), arrays)
    ours = None
    for name in run.flags.libraries:
        if not importlib.util.find_spec(name):
            continue
        calls = jax.jit(LIBRARIES[name]), jax.jit(jax.value_and_grad(LIBRARIES[name]))
        try:
            alone, both = (
                timing.warm(functools.partial(call, point, y), run.size(2, 1), run.size(1, 0))
                for call in calls
            )
        except jax.errors.JaxRuntimeError as error:  # A peer may run out of memory.
            print(f"{name}, {rows} rows: {error}")
            continue
        flat = np.asarray(ravel_pytree(both.result)[0])
        ours = flat if ours is None else ours
        times = {"Value, s": alone.seconds, "With gradient, s": both.seconds}
        agreement = {"Difference": abs(flat - ours).max() / abs(ours).max()}
        row = {"Rows": rows, "Library": name, **times, "Compiling, s": both.compiling}
        run.record("The log evidence", row | agreement)


def through_fits(run: harness.Run, rows: int) -> None:
    rng = np.random.default_rng(0)
    x, numbers = table(rng, rows)
    x, new, direction = (
        a.astype(run.flags.dtype) for a in (x, x[:1] / 2, rng.normal(size=x.shape))
    )
    for name, settings in run.some(FITS.items()):
        y = numbers.astype(run.flags.dtype)
        if "likelihood" in settings:
            y = jnp.asarray(numbers + rng.normal(0, 0.3, rows) > 0.3)

        def prediction(x, tolerance, y=y, settings=settings):
            options = jbrnn.Options(tolerance=tolerance)
            model = jbrnn.fit(run.key(), x, y, options=options, **settings)
            return jbrnn.predictive(model, new, noise=False).mean[0]

        value = jax.jit(prediction)
        fit, gradient = (
            timing.warm(functools.partial(call, x, jbrnn.Options().tolerance), run.size(3, 1))
            for call in (value, jax.jit(jax.grad(prediction)))
        )
        step = float(np.finfo(x.dtype).eps) ** 0.3
        above, below = (value(x + each * direction, CONVERGED) for each in (step, -step))
        expected = (above - below) / (2 * step)
        error = abs(jnp.vdot(gradient.result, direction) / expected - 1)
        times = {"Fit, s": fit.seconds, "Gradient, s": gradient.seconds}
        ratio = {"Ratio": gradient.seconds / fit.seconds, "Compiling, s": gradient.compiling}
        row = {"Rows": rows, "Fit": name, **times, **ratio}
        run.record("A prediction's gradient in x", row | {"From differences, %": 100 * error})


def measure(run: harness.Run) -> None:
    for rows in run.size(run.flags.rows, [30]):
        evidences(run, rows)
    for rows in run.size(run.flags.fit_rows, []):
        through_fits(run, rows)


def flags(parser: argparse.ArgumentParser) -> None:
    sizes = {"type": harness.within(10, 100_000), "nargs": "*"}
    parser.add_argument("--rows", default=[1000, 10_000], help="for the evidence", **sizes)
    parser.add_argument("--fit-rows", default=[1000], help="for whole fits", **sizes)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float64")
    harness.choose(parser, "--libraries", LIBRARIES)
