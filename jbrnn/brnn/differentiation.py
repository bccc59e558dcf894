"""Which fits have derivatives. In the others' arguments, a derivative raises with the reason.

A fit has derivatives where it ends at the solution of some equations. A network that learns alpha
stops short of one, and so does a kernel's bulk.
"""

import dataclasses

from jax import Array

from jbrnn.auto.policy import Policy
from jbrnn.brnn.request import Arguments, RidgeStart, WarmStart
from jbrnn.core.derivatives import refused
from jbrnn.latent.inducing import Inducing
from jbrnn.latent.kronecker import Kronecker
from jbrnn.latent.local import Local
from jbrnn.latent.repeated import Repeated
from jbrnn.latent.sparse import Sparse
from jbrnn.networks import fixed

_HOLD = (
    "Fit once outside the derivative. Then differentiate a fit from that model, with "
    "start=model and options=Options(hold=True), and without validation."
)


def of_whole_fit(arguments: Arguments) -> Arguments:
    """Returns the arguments, with a derivative in the rows and the kernels only if there is one."""
    obstacle = _obstacle(arguments)
    if obstacle is None:
        return arguments
    if arguments.terms is not None:
        return refused(arguments, *obstacle)
    table, validation = refused((arguments.table, arguments.validation), *obstacle)
    return arguments._replace(table=table, validation=validation)


def of_single_steps(arguments: Arguments) -> Arguments:
    """Returns the arguments of a fit that its caller steps through."""
    if arguments.terms is None:
        return arguments
    return refused(arguments, "the single steps of a kernel fit", "Differentiate jbrnn.fit.")


def of_learned_starts(arguments: Arguments) -> Arguments:
    """Returns the arguments without a derivative in an alpha or a beta that is only a start.

    Kernel terms alone forget where they started, so that there the derivative is 0.
    """
    if _may_be_held(arguments) or _learns_kernels_alone(arguments):
        return arguments
    reason = "alpha or beta, which this fit learns", "Pass Options(hold=True)."

    def of_start(start: WarmStart) -> WarmStart:
        alpha, beta, occam = refused((start.alpha, start.noise.beta, start.occam), *reason)
        noise = start.noise._replace(beta=beta)
        return dataclasses.replace(start, alpha=alpha, noise=noise, occam=occam)

    alpha, beta = refused((arguments.alpha, arguments.beta), *reason)
    arguments = arguments._replace(alpha=alpha, beta=beta)
    if arguments.start is not None:
        arguments = arguments._replace(start=of_start(arguments.start))
    if arguments.of_ridge is not None:
        choice, spec, start, alpha = arguments.of_ridge
        of_ridge = RidgeStart(choice, spec, of_start(start), refused(alpha, *reason))
        arguments = arguments._replace(of_ridge=of_ridge)
    return arguments


def _obstacle(arguments: Arguments) -> tuple[str, str] | None:
    """Returns what has no derivative and the remedy, unless the fit has one."""
    form = arguments.form
    if arguments.spec.policy != Policy():
        return 'a fit with kernel="auto"', "Pass kernel terms of your own choice."
    if isinstance(form, Local):
        return "a fit with local blocks", "Pass inducing=False, and no form."
    if isinstance(form, Sparse) and not form.exact:
        return "a fit with Monte Carlo traces", "Pass form=jbrnn.latent.Sparse(exact=True)."
    if isinstance(form, Inducing):
        return "a fit with inducing rows", "Pass inducing=False."
    if isinstance(form.inner if isinstance(form, Repeated) else form, Kronecker):
        name = "a fit of correlated outputs with one kernel that has no length"
        return name, "Pass rank=0 for independent outputs."
    if arguments.validation is None and _may_be_held(arguments):
        return None
    if arguments.validation is not None or not _learns_kernels_alone(arguments):
        return "the rows of a fit that learns alpha and beta or stops early", _HOLD
    if arguments.terms is not None and arguments.terms.has_bulk:
        name = "a fit that learns a kernel's network, or over 32 numbers in a kernel of your own"
        return name, f"{_HOLD} Or hold those fields, or use jbrnn.log_evidence."
    return None


def _may_be_held(arguments: Arguments) -> bool:
    """Where `hold` is itself on the device, a derivative that it lacks comes out as NaN."""
    return isinstance(arguments.rules.hold, Array) or bool(arguments.rules.hold)


def _learns_kernels_alone(arguments: Arguments) -> bool:
    return arguments.terms is not None and not fixed.has_network(arguments.spec.mean_function)
