"""The automatic model's last step: uncertainty that agrees with its errors on rows left out.

For normal noise, a row that is left out has the error e and the variance v + N, of which N is the
noise's. With o as the optimism,

    inflation = (1 + o) max(1, mean of e^2 / (v + N)),   noise = inflation N + o (mean of e^2).

A fit on local blocks has errors enough to narrow its variances too, so there the 1 is a half. For
unordered classes, the outputs' means are multiplied by the factor that predicts best.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.auto import counting as counts
from jbrnn.auto import variance_profile
from jbrnn.auto.counting import Counting
from jbrnn.auto.policy import Calibrated
from jbrnn.core import cells, rows
from jbrnn.core.rows import Rows
from jbrnn.inference.scheme import Conclusion, LeftOut
from jbrnn.inference.training import Training
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.noise import Noise
from jbrnn.likelihoods.sites import Marginals
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.posterior.calibration import Calibration, VarianceProfile

# A row that is left out has still helped to choose the kernel. Each effective parameter of that
# flatters the squared errors by about this much over n.
_OPTIMISM = 3.0
_LARGEST_FRACTION = 0.02  # Of all weight, that one row has in a calibration.
_UNDETERMINED = 100.0  # A left-out variance of this many times y's shows nothing but a flat prior.
_ROWS = 2048  # That are left out of a fit with inducing rows.
_FEWEST_OTHERS = 256
_MOST_ROWS = 4096  # Of any other fit.
_SCALE_STEPS = 6
_ALLOWANCE = 2.0  # Over the root of the rows, the relative error of a variance with long tails.
_USUAL_SQUARE = 9.0  # Of a standardised error, which always counts in full.
_LEAST_INFLATION = 0.8  # Of the second member, whose held-out rows may be few.


def calibrated(
    training: Training, conclusion: Conclusion, counting: Counting, *, keeps_variances: bool
) -> Calibrated:
    """Returns the calibration of a fit. With `keeps_variances`, only its predictions widen."""
    assert conclusion.latent is not None
    likelihood = training.likelihood
    noise = training.noise_at(conclusion.point)
    calibration = dataclasses.replace(_none(noise, counting), beside_effects=keeps_variances)
    if likelihood.has_normal_noise and training.rows.noise is None:
        left_out = _left_out(training, conclusion, counting)
        return _for_normal_noise(training, conclusion.latent.terms, calibration, left_out)
    # Variational sites do not say what the posterior would be without a row.
    are_unordered = isinstance(likelihood, Classes) and not likelihood.ordered
    if are_unordered and conclusion.left_out is not None:
        left_out = _left_out(training, conclusion, counting)
        sharpness = _sharpness(training, left_out.marginals, left_out.data, noise)
        calibration = dataclasses.replace(calibration, sharpness=sharpness)
    return Calibrated(calibration, noise.beta)


def of_second_member(
    training: Training,
    terms: Terms,
    noise: Noise,
    data: Rows,
    left_out: Marginals,
    all_left_out: LeftOut,
    counting: Counting,
) -> Calibrated:
    """Returns the calibration from held-out rows, whose errors need no allowance for optimism.

    For numbers, the steps are expectation maximisation of the errors' scale. Those rows may be few,
    so none of them may add more than a tenth to it, and it gains about its own standard error. How
    the errors vary is learned from all rows.

    Args:
        data, left_out: The held-out rows, and the outputs at each when it is left out.
    """
    likelihood = training.likelihood
    calibration = _none(noise, counting)
    data = data._replace(
        weights=jnp.where(counting.are_copies, _capped(data.weights), data.weights)
    )
    if likelihood.is_separable:
        sharpness = _sharpness(training, left_out, data, noise)
        return Calibrated(dataclasses.replace(calibration, sharpness=sharpness), noise.beta)
    variances = left_out.variance + terms.noise_variances(data.x, noise.beta)
    profile = None
    if likelihood.has_normal_noise:
        marginals, all_data, *_ = _sampled(all_left_out)
        profile = _profile(training, terms, marginals, all_data, noise.beta)
        variances *= profile(data.x, left_out.mean)
    squares = rows.mask(cells.filled(data.y - left_out.mean) ** 2, data.weights)
    largest_square = jnp.maximum(_USUAL_SQUARE, data.weights.sum() / 10)

    def improve(_: Array, inflation: Array) -> Array:
        widened = data._replace(noise=inflation[None] * variances)
        precision = likelihood.local_sites(Marginals.at(left_out.mean), widened, noise).precision
        weighted_squares = jnp.minimum(rows.mask(precision * squares, data.weights), largest_square)
        return inflation * weighted_squares.sum(axis=0) / cells.counts(data)

    inflation = lax.fori_loop(0, _SCALE_STEPS, improve, jnp.ones_like(variances[0]))
    allowance = 1 + _ALLOWANCE * lax.rsqrt(cells.counts(data))
    inflation = jnp.where(training.is_held, 1, allowance * jnp.fmax(inflation, _LEAST_INFLATION))
    if profile is not None:
        profile = dataclasses.replace(profile, known=inflation * profile.known)
    inflation = inflation.reshape(noise.beta.shape)
    calibration = dataclasses.replace(calibration, inflation=inflation, profile=profile)
    return Calibrated(calibration, noise.beta / inflation)


def moderated(marginals: Marginals) -> Array:
    """Returns the log odds that have about the marginals' mean probabilities, by MacKay's rule."""
    return marginals.mean * lax.rsqrt(1 + np.pi / 8 * marginals.variance)


def _none(noise: Noise, counting: Counting) -> Calibration:
    """Returns the calibration that changes nothing."""
    ones = jnp.ones_like(noise.beta)
    return Calibration(
        inflation=ones, sharpness=ones, fitted_beta=noise.beta, weight_scale=counting.weight_scale
    )


def _left_out(training: Training, conclusion: Conclusion, counting: Counting) -> LeftOut:
    """Returns the predictions of rows left out, with the weights that those have here."""
    if conclusion.left_out is None:
        left_out = _sample_left_out(training, conclusion, counting)
    else:
        left_out = _sampled(conclusion.left_out(counting.observations(training.rows.weights)))
    data = left_out.data
    if training.likelihood.has_normal_noise and training.mean.effects:
        data = _without_undetermined_cells(left_out.marginals, data)
    weights = jnp.where(counting.are_copies, _capped(data.weights), data.weights)
    return left_out._replace(data=data._replace(weights=weights))


def _sampled(left_out: LeftOut) -> LeftOut:
    """Returns no more of the rows than a calibration needs."""
    both = left_out.data._replace(x=(left_out.data.x, left_out.marginals))
    sample = rows.sample(both, _MOST_ROWS)
    x, marginals = sample.x
    return left_out._replace(marginals=marginals, data=sample._replace(x=x))


def _sample_left_out(training: Training, conclusion: Conclusion, counting: Counting) -> LeftOut:
    """Returns the predictions for a sample of a fit with inducing rows.

    A new row is never an inducing row, so those count only if there are hardly any others.
    """
    latent = conclusion.latent
    assert latent is not None
    data = rows.sample(training.rows, _ROWS)
    mean, jacobian = training.mean.linearize(conclusion.point.params, data.x)
    given_weights = latent.at(data.x)
    jacobian = Jacobian.of(jacobian.dense() + given_weights.jacobian)
    covariance = conclusion.inverse.covariance.of_outputs(jacobian) + given_weights.covariance
    marginals = Marginals(mean + given_weights.mean, jnp.diagonal(covariance, axis1=1, axis2=2))

    with_copies = data._replace(weights=counts.weight_of_equals(data, training.rows))
    noise = training.noise_at(conclusion.point)
    sites = training.likelihood.local_sites(marginals, with_copies, noise)
    cavity = sites.cavity(marginals, counting.observations(with_copies.weights))
    cavity = cavity._replace(variance=cavity.variance + given_weights.unexplained)

    is_inducing = rows.fingerprints(data.x)[:, None] == rows.fingerprints(latent.x)[None]
    of_others = jnp.where(is_inducing.any(axis=1), 0, data.weights)
    weights = jnp.where(jnp.count_nonzero(of_others) >= _FEWEST_OTHERS, of_others, data.weights)
    hyperparameters = latent.terms.variances.size + latent.terms.parameter_count
    return LeftOut(cavity, data._replace(weights=weights), hyperparameters / training.count)


def _for_normal_noise(
    training: Training, terms: Terms, calibration: Calibration, left_out: LeftOut
) -> Calibrated:
    marginals, data, effective, least_inflation = left_out
    fitted_beta = calibration.fitted_beta
    fitted_noise = 1 / (2 * fitted_beta.reshape(1, -1))
    counts = cells.counts(data)

    def mean(values: Array) -> Array:
        """Returns the mean over the observed cells, which is like beta."""
        total = rows.sums(jnp.where(jnp.isnan(data.y), 0, values), data.weights)
        return (total / counts).reshape(fitted_beta.shape)

    squares = (data.y - marginals.mean) ** 2
    optimism = _OPTIMISM * effective
    inflation = jnp.maximum(mean(squares / (marginals.variance + fitted_noise)), least_inflation)
    inflation *= 1 + optimism
    # An error in the lengths also reaches the rows that the kernel is sure of.
    noise = inflation / (2 * fitted_beta) + optimism * mean(squares)
    inflation = jnp.where(training.is_held, 1, inflation)
    beta = jnp.where(training.is_held, fitted_beta, 1 / (2 * noise))

    widened = marginals._replace(variance=inflation.reshape(1, -1) * marginals.variance)
    profile = _profile(training, terms, widened, data, beta)
    if not calibration.beside_effects:
        calibration = dataclasses.replace(calibration, inflation=inflation, profile=profile)
        return Calibrated(calibration, beta)
    # A mixed model reports REML's variances, so its profile takes over all of the widening.
    total = widened.variance + 1 / (2 * beta.reshape(1, -1))
    widening = mean(total / (marginals.variance + fitted_noise)).ravel()
    profile = dataclasses.replace(
        profile,
        constant=profile.constant + jnp.log(widening),
        known=profile.known / inflation.ravel(),
    )
    return Calibrated(dataclasses.replace(calibration, profile=profile), fitted_beta)


def _profile(
    training: Training, terms: Terms, left_out: Marginals, data: Rows, beta: Array
) -> VarianceProfile:
    noise = terms.noise_variances(data.x, beta)
    return variance_profile.fit(terms, left_out, data, noise, is_held=training.is_held)


def _sharpness(training: Training, left_out: Marginals, data: Rows, noise: Noise) -> Array:
    """Returns the posterior mean of the factor on the outputs' means, under a prior about 1."""
    log_odds = rows.mask(moderated(left_out), data.weights)

    def loss(factor: Array) -> Array:
        return training.likelihood.loss_of_rows(factor * log_odds, data.y, data.weights, noise)[0]

    factors = jnp.asarray(np.exp(np.linspace(-0.7, 1.4, 43)), log_odds.dtype)
    posterior = jax.nn.softmax(-jax.vmap(loss)(factors) - (factors - 1) ** 2)
    return jnp.where(training.is_held, 1, posterior @ factors)


def _without_undetermined_cells(left_out: Marginals, data: Rows) -> Rows:
    """Returns the rows with those cells of y empty that no other row predicts.

    So it is for the only row in a level of a fixed effect. Left out, its error is arbitrary.
    """
    counts = cells.counts(data)
    mean = rows.sums(cells.filled(data.y), data.weights) / counts
    variance = rows.sums(cells.filled(data.y - mean[None]) ** 2, data.weights) / counts
    is_undetermined = left_out.variance > _UNDETERMINED * variance[None]
    determined = data._replace(y=jnp.where(is_undetermined, jnp.nan, data.y))
    has_any = cells.counts(determined) > 0
    return data._replace(y=jnp.where(has_any[None], determined.y, data.y))


def _capped(weights: Array) -> Array:
    """Returns weights of the same total, of which no few decide a calibration."""
    largest = jnp.maximum(_LARGEST_FRACTION, 3 / jnp.sign(weights).sum())
    capped = weights
    for _ in range(4):  # Each cap lowers the total, and so the next cap.
        capped = jnp.minimum(capped, largest * capped.sum())
    return capped * weights.sum() / capped.sum()
