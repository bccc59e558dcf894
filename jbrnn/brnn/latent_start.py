"""The setup of a fit with kernel terms: their starting values, and the scheme for their form.

first_terms.py            Where the terms start.
sample_fit.py             Any fit of the kernels alone that comes before the fit itself.
exact_schemes.py          The scheme of an exact form.
approximate_schemes.py    Those of inducing rows and of local blocks.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.auto.counting import Counting
from jbrnn.brnn import approximate_schemes, exact_schemes, first_terms
from jbrnn.brnn.request import Arguments
from jbrnn.core.rows import Rows
from jbrnn.inference.loop import Referee, Setup
from jbrnn.inference.monte_carlo_reml import MonteCarloREML
from jbrnn.inference.training import Training
from jbrnn.kernels.groupings import Residuals
from jbrnn.latent.inducing import Inducing
from jbrnn.latent.local import Local
from jbrnn.latent.sparse import Sparse


def setup(
    arguments: Arguments, training: Training, raw: Rows, counting: Counting | None
) -> tuple[Setup, Array]:
    """Returns the setup, and whether the form leaves a level of a `Factor` without an effect."""
    form = arguments.form
    rules = arguments.rules
    if isinstance(form, Local):
        on_blocks = approximate_schemes.on_local_blocks(arguments, training, form, raw, counting)
        return on_blocks, jnp.zeros((), bool)
    start = first_terms.start_of(arguments, training, raw, counting)
    if isinstance(form, Inducing):
        training, variational = approximate_schemes.with_inducing_rows(training, form, start, rules)
        is_refused = variational.form.leaves_out_levels(training.rows)
        return Setup(training, rules, variational), is_refused
    if isinstance(start.terms.kernels[-1], Residuals):
        sample, scheme = start.sample, exact_schemes.of_formula(form, start)
    else:
        sample, scheme = exact_schemes.of_kernels(form, start, rules)
    if isinstance(form, Sparse):
        assert isinstance(scheme.form, Sparse)
        sample = exact_schemes.with_absorbed_effects(sample, scheme.form)
        if not form.exact:
            scheme = MonteCarloREML.of(scheme, jax.random.fold_in(arguments.key, 0))
    training = dataclasses.replace(sample, validation=training.validation)
    referee = Referee()
    if scheme.starts_without_network:
        referee = start.policy.referee(training, counting)
    return Setup(training, rules, scheme, referee), jnp.zeros((), bool)
