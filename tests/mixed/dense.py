"""The textbook's dense formulas, for a covariance V of all records."""

import numpy as np
import pandas as pd
import pytest


def indicators(values, levels=None):
    levels = np.unique(values) if levels is None else np.asarray(levels)
    return (np.asarray(values)[:, None] == levels).astype(float)


def model_matrix(frame, *factors, numbers=()):
    """Returns an intercept, treatment contrasts and numbers."""
    contrasts = [indicators(frame[name])[:, 1:] for name in factors]
    return np.column_stack([np.ones(len(frame)), *contrasts, *(frame[name] for name in numbers)])


def projection(x, v):
    """Returns REML's P, and the fixed effects' covariance."""
    inverse = np.linalg.inv(v)
    covariance = np.linalg.inv(x.T @ inverse @ x)
    return inverse - inverse @ x @ covariance @ x.T @ inverse, covariance


def log_likelihood(y, x, v, reml=True):
    p, covariance = projection(x, v)
    value = y @ p @ y + np.linalg.slogdet(2 * np.pi * v)[1]
    return -(value - reml * np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


def assert_is_maximum(model, y, x, covariance_of, reml=True):
    """Checks the likelihood and the fixed effects, and that no covariance can do better nearby."""
    y = np.asarray(y)
    variances = model.variances
    v = covariance_of(variances)
    best = log_likelihood(y, x, v, reml)
    assert model.log_likelihood == pytest.approx(best, abs=2e-4)
    _, covariance = projection(x, v)
    estimates, errors = (
        model.fixed.filter(like=title).to_numpy().ravel() for title in ("estimate", "error")
    )
    np.testing.assert_allclose(errors, np.sqrt(np.diagonal(covariance)), rtol=1e-4)
    expected = covariance @ x.T @ np.linalg.solve(v, y)
    np.testing.assert_allclose(estimates / errors, expected / errors, atol=1e-4)

    rng = np.random.default_rng(0)
    for key in set(variances).difference(model.design.held):
        for change in rng.normal(0, 0.01, (2, 16, 16)):
            for sign in (-1, 1):
                moved = variances | {key: _moved(variances[key], sign * change)}
                assert log_likelihood(y, x, covariance_of(moved), reml) < best + 1e-5


def assert_predicts(frame, y, x, v, cross, prior, prefix=""):
    """Checks a frame of levels, whose values have these covariances with y and these variances."""
    p, _ = projection(x, v)
    explained = np.sum((cross @ p) * cross, axis=1)
    np.testing.assert_allclose(frame[f"{prefix}value"], cross @ p @ np.asarray(y), atol=1e-5)
    np.testing.assert_allclose(frame[f"{prefix}error"], np.sqrt(prior - explained), rtol=1e-4)
    np.testing.assert_allclose(frame[f"{prefix}reliability"], explained / prior, atol=1e-4)


def _moved(value, change):
    """Returns a covariance nearby, with the same zeros."""
    if isinstance(value, pd.Series):
        return value * (1 + change[0, : len(value)])
    matrix = np.atleast_2d(value)
    deviations = np.sqrt(np.diagonal(matrix))
    mixing = change[: len(matrix), : len(matrix)] * deviations[:, None] / deviations
    mixing = np.eye(len(matrix)) + mixing * (matrix != 0)
    return (mixing @ matrix @ mixing.T).reshape(np.shape(value))
