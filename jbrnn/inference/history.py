"""What a fit records of each epoch."""

from jax import Array

from jbrnn.core.trees import pytree


@pytree
class History:
    """One entry for each epoch up to the limit, (epochs,). Those after the last epoch repeat it.

    With several outputs, `rmse` and `beta` are (epochs, outputs).

    Attributes:
        objective: What the step minimised, at the accepted weights.
        rmse: The error on the training rows after the step, in y's units.
        log_evidence: The log evidence before the step, or after it for a linear mean beside kernel
            terms.
        alpha, beta, gamma, mu: Their values after the epoch. Where each input has an alpha, this
            is their geometric mean.
        trials: How many damped steps the epoch tried.
        validation: Minus the mean log-likelihood of the validation rows, if there are any.
    """

    objective: Array
    rmse: Array
    log_evidence: Array
    alpha: dict[str, Array]
    beta: Array
    gamma: Array
    mu: Array
    trials: Array
    validation: Array | None = None
