"""Every form of the latent term, and sparse least squares, under `shard_map` and `pmap`.

Tracing finds the faults in `shard_map`'s types, and is quick. The slow tests compare the numbers
with those of one device.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jbrnn
from jbrnn import distributed, genetics, kernels, latent
from jbrnn.brnn.arguments import parse
from jbrnn.core import trees
from tests.cases import sample
from tests.distributed.shared import KEY, ROWS, WHOLE, devices, on_shards

X, Y = sample(rows=24)
TRAITS = np.column_stack([Y, X[:, 2] - Y + np.random.default_rng(1).normal(0, 0.3, 24)])
LEVELS = np.c_[np.arange(24) % 6, np.arange(24) // 6] * 1.0
BY_LEVEL = np.sin(LEVELS[:, 0]) + np.cos(2 * LEVELS[:, 1]) + Y / 4
TWINS = np.tile(X, (11, 1))
OF_TWINS = np.tile(Y, 11) + np.random.default_rng(2).normal(0, 0.2, len(TWINS))
_, PEDIGREE = genetics.relationships([1, 2, 3, 4, 5, 6], [0, 0, 1, 1, 3, 3], [0, 0, 2, 2, 4, 0])
BLOCKS = latent.Local(block=12, inducing=4, steps=4, batch=2, sample=16)
SMOOTH = kernels.Matern52()
RELATED = kernels.Related(PEDIGREE, column=0) + kernels.Factor(column=1)
BRIEF = jbrnn.Options(epochs=8)


class Case(NamedTuple):
    form: type
    x: np.ndarray
    y: np.ndarray
    settings: dict[str, Any]


CASES = {
    "dense": Case(latent.Dense, X, Y, {"kernel": SMOOTH}),
    "deep": Case(latent.Dense, X, Y, {"kernel": kernels.Deep(SMOOTH, neurons=2, features=1)}),
    "kronecker": Case(latent.Kronecker, X, TRAITS, {"kernel": kernels.Linear()}),
    "traits": Case(latent.Traits, X, TRAITS, {"kernel": SMOOTH}),
    "repeated": Case(latent.Repeated, TWINS, OF_TWINS, {"kernel": SMOOTH}),
    "inducing": Case(latent.Inducing, X, Y, {"kernel": SMOOTH, "inducing": 8}),
    "blocks": Case(latent.Local, X, Y, {"kernel": SMOOTH, "form": BLOCKS}),
    "automatic": Case(latent.Local, X, Y, {"kernel": "auto", "form": BLOCKS.replace(exact=True)}),
    "sparse": Case(latent.Sparse, LEVELS, BY_LEVEL, {"kernel": RELATED}),
    "sampled": Case(
        latent.Sparse, LEVELS, BY_LEVEL, {"kernel": RELATED, "form": latent.Sparse(exact=False)}
    ),
}
# The host counts repeated rows and analyses sparse equations, which split rows do not allow.
NEED_THE_HOST = ["repeated", "sparse", "sampled"]
CAN_BE_SPLIT = [name for name in CASES if name not in NEED_THE_HOST]
SMALL_AUTOMATIC = Case(latent.Dense, *sample(rows=500), {"kernel": "auto"})


def summary(model, case):
    predicted = jbrnn.predictive(model, case.x[:3])
    return model.log_evidence, predicted.mean, predicted.std


def fitted(case, x, y, **settings):
    if case is SMALL_AUTOMATIC:  # Its own limit lets it reach the second member.
        return summary(jbrnn.fit(KEY, x, y, **case.settings, **settings), case)
    return summary(jbrnn.fit(KEY, x, y, options=BRIEF, **case.settings, **settings), case)


def on_each_device(how, function):
    """Returns the function mapped over a leading axis, with one call on each device."""
    if how == "pmap":
        return jax.pmap(function)

    def on_device(arguments):
        results = function(jax.tree.map(lambda array: array[0], arguments))
        return jax.tree.map(lambda array: array[None], results)

    mesh = Mesh(devices(2), "rows")
    return jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=ROWS, out_specs=ROWS))


def on_split_rows(function):
    return jax.shard_map(function, mesh=Mesh(devices(2), "rows"), in_specs=ROWS, out_specs=WHOLE)


def batch_of(y):
    """Returns different targets for each device."""
    return np.stack([y, y**2 - y])[: len(devices(2))]


def assert_close(actual, expected, tolerance=1e-6):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


def assert_each_device_has_its_result(function, batch, tolerance=1e-6):
    alone = jax.jit(function)
    calls = [trees.take(batch, index) for index in range(len(devices(2)))]
    expected = jax.tree.map(lambda *arrays: np.stack(arrays), *map(alone, calls))
    for how in "shard_map", "pmap":
        assert_close(on_each_device(how, function)(batch), expected, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_a_batch_of_fits_has_the_types_that_shard_map_needs(name):
    case = CASES[name]
    planned, _ = parse(KEY, case.x, case.y, **case.settings)
    assert type(planned.form) is case.form
    assert (planned.second is not None) == (name == "automatic")
    fit = functools.partial(fitted, case, case.x)
    _, mean, _ = jax.eval_shape(on_each_device("shard_map", fit), batch_of(case.y))
    assert mean.shape == batch_of(case.y[:3]).shape


@pytest.mark.parametrize("name", CAN_BE_SPLIT)
def test_the_types_prove_that_all_shards_of_the_rows_get_one_model(name):
    case = CASES[name]
    fit = functools.partial(fitted, case, axis_name="rows")
    _, mean, _ = jax.eval_shape(on_split_rows(fit), case.x, case.y)
    assert mean.shape == case.y[:3].shape


def test_the_sparse_form_refuses_split_rows():
    case = CASES["sampled"]
    fit = functools.partial(fitted, case, axis_name="rows")
    with pytest.raises(ValueError, match="not split"):
        jax.eval_shape(on_split_rows(fit), case.x, case.y)
    with pytest.raises(ValueError, match="not split"):
        distributed.fit(KEY, case.x, case.y, **case.settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CASES, "small automatic"])
def test_each_device_gets_the_fit_of_its_own_targets(name):
    case = CASES.get(name, SMALL_AUTOMATIC)
    fit = functools.partial(fitted, case, case.x)
    tolerance = 1e-4 if name == "sampled" else 1e-6  # Its iterations are in float32.
    assert_each_device_has_its_result(fit, batch_of(case.y), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CAN_BE_SPLIT, "repeated", "sparse", "small automatic"])
def test_split_rows_give_the_fit_of_one_device(name):
    """Repeated rows and pedigrees then take the dense form, which has the same answer."""
    case = CASES.get(name, SMALL_AUTOMATIC)
    expected = fitted(case, case.x, case.y)
    fit = functools.partial(fitted, case, axis_name="rows")
    for how in "shard_map", "pmap":
        for of_shard in on_shards(how, fit, case.x, case.y, count=2):
            assert_close(of_shard, expected)
    options = {} if case is SMALL_AUTOMATIC else {"options": BRIEF}
    model = distributed.fit(KEY, case.x, case.y, devices=devices(5), **options, **case.settings)
    assert_close(summary(model, case), expected)


def test_a_fits_derivative_can_be_lowered_under_shard_map():
    """Tracing alone does not check the types within `custom_linear_solve`."""
    case = CASES["dense"]
    gradient = jax.grad(lambda y: fitted(case, case.x, y)[1].sum())
    lowered = on_each_device("shard_map", gradient).lower(batch_of(case.y))
    assert lowered.out_info.shape == batch_of(case.y).shape


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "sparse"])
def test_no_derivative_through_a_fit_is_summed_over_the_devices(name):
    case = CASES[name]

    def prediction(y):
        return jbrnn.predict(jbrnn.fit(KEY, case.x, y, **case.settings), case.x[:1]).sum()

    assert_each_device_has_its_result(jax.grad(prediction), batch_of(case.y))


def evidence(length, y):
    return jbrnn.log_evidence(2.0 * kernels.Matern52(length=length), X, y, noise=0.1)


def test_each_device_gets_its_own_log_evidence_and_gradient():
    ys = batch_of(Y)
    lengths = np.array([0.5, 0.8])[: len(ys)]
    with_gradient = jax.value_and_grad(lambda arguments: evidence(*arguments))
    assert_each_device_has_its_result(with_gradient, (lengths, ys))


def test_a_length_that_all_devices_share_has_the_gradient_of_their_total_log_evidence():
    def total(length):
        return on_each_device("shard_map", functools.partial(evidence, length))(batch_of(Y)).sum()

    total = jax.jit(jax.value_and_grad(total))
    (above, _), (below, _) = total(0.5 + 1e-6), total(0.5 - 1e-6)
    assert total(0.5)[1] == pytest.approx(float(above - below) / 2e-6, rel=1e-6)


GROUP_OF_ROW = np.arange(24) % 6


def lines(y, x=X[:, 0], **settings):
    """Fits a level for each group and one slope to two sets of rows, whose noise is learned."""

    def residual(params, row):
        return params["levels"] + params["slope"] * row[0] - row[1]

    result = jbrnn.least_squares(
        {"first": residual, "second": residual},
        {"levels": np.zeros(6), "slope": 0.0},
        rows={"first": (x, y), "second": (x**2, 3 * y)},
        index={"first": {"levels": GROUP_OF_ROW}, "second": {"levels": GROUP_OF_ROW // 2}},
        noise="learn",
        **settings,
    )
    return result.params, result.stderr, result.noise, result.residuals


def test_least_squares_with_an_index_and_learned_noise_has_the_types_that_shard_map_needs():
    params, *_ = jax.eval_shape(on_each_device("shard_map", lines), batch_of(Y))
    assert params["levels"].shape == (len(devices(2)), 6)
    split = on_split_rows(functools.partial(lines, axis_name="rows"))
    *_, residuals = jax.eval_shape(split, Y, X[:, 0])
    assert residuals["second"].shape == (24,)


@pytest.mark.slow
def test_least_squares_with_an_index_and_learned_noise_gives_the_fit_of_one_device():
    assert_each_device_has_its_result(lines, batch_of(Y))
    fit = functools.partial(lines, axis_name="rows")
    for how in "shard_map", "pmap":
        for of_shard in on_shards(how, fit, Y, X[:, 0], count=2):
            assert_close(of_shard, lines(Y))
