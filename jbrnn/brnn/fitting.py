"""`fit`, the main entry point."""

from collections.abc import Hashable, Sequence
from typing import Any

from jax import Array

from jbrnn import lm
from jbrnn.brnn import arguments, driver
from jbrnn.brnn.model_parts import Kernels
from jbrnn.brnn.options import Options
from jbrnn.brnn.request import Alpha
from jbrnn.core.checks import Data
from jbrnn.core.trees import PyTree
from jbrnn.latent.interface import Latent
from jbrnn.likelihoods import Likelihood
from jbrnn.networks.building import Groups, Neurons
from jbrnn.networks.dense import Activation
from jbrnn.networks.network import Network
from jbrnn.posterior.model import Model
from jbrnn.priors import Prior
from jbrnn.runtime import device
from jbrnn.runtime.progress import Progress


@device.of_data
def fit(
    key: Array,
    x: Data,
    y: Data,
    *,
    neurons: Neurons | None = None,
    activation: Activation | None = None,
    groups: Groups | None = None,
    network: Network | None = None,
    kernel: Kernels | None = None,
    inducing: int | bool | str = "auto",
    rank: int | str = "auto",
    form: Latent | None = None,
    fixed: Any = None,
    intercept: bool = True,
    likelihood: Likelihood | None = None,
    prior: Prior | str | PyTree | None = None,
    alpha: Alpha | None = None,
    beta: float | Array | None = None,
    standardize: bool | str = True,
    weights: Data | None = None,
    observed: Data | None = None,
    noise: Data | None = None,
    members: int = 1,
    start: Model | None = None,
    validation: Sequence[Data] | None = None,
    solver: lm.Solver | str = "auto",
    options: Options = arguments.DEFAULTS,
    progress: Progress = False,
    axis_name: Hashable | None = None,
) -> Model:
    """Fits a Bayesian regularized network, kernel terms or both, wholly on the device.

    Levenberg-Marquardt steps lower F = -log-likelihood + sum_g alpha_g E_g, while alpha and the
    noise level move towards the maximum of the evidence.

    Args:
        key: A random key for the starting weights.
        x: The inputs, (n, p) or (n,). With `network`, any array or pytree of arrays by row.
        y: The targets, (n,) or (n, outputs), or each row's class.
        neurons: A hidden layer's size, or a tuple of them; () is a linear model. With `groups`
            it can be a dict of those. The default follows from x's shape.
        activation: "tanh" (the default), another name, or an elementwise function.
        groups: Names, each with columns of x. The model is a sum of one network for each.
        network: A `Network` or a Flax NNX module, in place of the three above.
        kernel: Terms to add to the network: a `jbrnn.kernels.Kernel`, or a dict of them by name.
            Without `neurons`, `groups` or `network`, they are added to a constant. "auto" chooses
            both the terms and the network.
        inducing: How many rows stand for all in the kernel, or False for the exact kernel. "auto"
            is exact for up to 5,120 distinct rows, 40,000 with thousands of markers or subjects,
            or 1,536 with `kernel="auto"`, and beyond that takes local blocks where they can serve.
        rank: How many common factors the covariances between several outputs have, beside a
            variance for each. 0 makes the outputs independent. "auto" leaves the covariances free
            for up to 8 outputs, and else takes 4.
        form: What factorizes the kernels' covariance: `jbrnn.latent.Local()` for local blocks, or
            a `jbrnn.latent.Latent` of your own.
        fixed: Columns of x with a linear effect and no penalty: positions, names, a slice or a
            mask. By default the kernels and the built-in network leave them out.
        intercept: With False, kernel terms and fixed effects have no constant beside them, so
            the process has the mean 0 in y's own units.
        likelihood: A `jbrnn.likelihoods.Likelihood`. The default is Gaussian noise.
        prior: Which weights share an alpha: each "layer" (the default), all ("shared"), those of
            each "input" or each "group" of inputs, or those with the same name in a pytree.
            Or "none" for no penalty, or a `jbrnn.priors.Prior`.
        alpha, beta: Their starting values, in scaled units. alpha is one number, or a dict with
            some of the groups of `model.alpha`. `Options(hold=True)` keeps them.
        standardize: True gives x and y mean 0 and variance 1, "range" maps them onto [-1, 1],
            "robust" also draws in x's long tails, and False takes them as they are.
        weights: How many times each row counts, (n,). A row of weight 0 may hold anything.
        observed: Booleans like y. False leaves that cell out, whatever it holds.
        noise: Each cell's known noise variance, like y and in its squared units, or one number
            for all. The noise is then not learned.
        members: How many fits from independent starts make up the model.
        start: A model to go on from, in its units and with its network, kernel and likelihood.
        validation: (x, y), perhaps with weights and then observed. The result is the epoch that
            predicts them best.
        solver: "primal" factorizes a matrix as wide as the parameters, and "dual" one as wide as
            the rows. They give the same fit, and "auto" takes the smaller, or "iterative", which
            forms no matrix, if neither fits in memory. Or "qr", or a `jbrnn.lm.Solver`.
        options: How to start, damp and stop.
        progress: True draws a bar, and lets Ctrl-C end the fit and keep it. A function is called
            instead, with the epochs so far and the log evidence, and ends it by returning True.
        axis_name: The axis of a `pmap`, `shard_map` or `vmap` that the rows, and any validation
            rows, are split over. Every shard gets the model of all rows, from the first one's key.

    Returns:
        A `Model`. With several members, its arrays have a leading axis for them. Where ridge
        regression finds a signal that a plain network has missed, it is that linear model.

    Raises:
        ValueError: For a wrong shape or option, for bad values in host arrays, and for a problem
            too large for the device. Bad values in JAX arrays end in `model.status` instead.

    >>> import jbrnn, jax, jax.numpy as jnp
    >>> x = jnp.linspace(-3, 3, 100)
    >>> y = jnp.sin(x) + 0.1 * jax.random.normal(jax.random.key(0), (100,))
    >>> model = jbrnn.fit(jax.random.key(1), x, y)
    >>> jbrnn.Status(int(model.status))
    <Status.CONVERGED: 1>
    >>> bool(abs(jbrnn.predict(model, x) - jnp.sin(x)).max() < 0.15)
    True
    """
    settings = {name: value for name, value in locals().items() if name != "progress"}
    return driver.run(*arguments.parse(**settings), progress)
