"""A call is tuned for the device that holds its data, which need not be the default one."""

import jax
import numpy as np
import pytest

import jbrnn
from jbrnn import baselines, distributed, upscale, xcm
from jbrnn.runtime import device
from tests.cases import LINEAR, NEW, X, Y, fit
from tests.parts import Decay

OTHER = jax.devices("cpu")[-1]  # Beside a GPU, it is of another kind too.
KEY = jax.random.key(0)


class Asked(Exception):
    pass


CALLS = {
    "fit": lambda x: fit(x),
    "vmap": lambda x: jax.vmap(fit)(x[None]),
    "grad": lambda x: jax.grad(lambda x: fit(x, options=jbrnn.Options(hold=True)).rmse)(x),
    "folds": lambda x: jbrnn.cross_validate(KEY, x, Y),
    "select": lambda x: jbrnn.select(KEY, x, Y, candidates=[2]),
    "init": lambda x: jbrnn.brnn.init(KEY, x, Y),
    "objective": lambda x: jbrnn.brnn.objective(Y[:3], x, Y, alpha=1, network=LINEAR),
    "R": lambda x: jbrnn.compat.brnn(KEY, x, Y),
    "lm": lambda x: jbrnn.lm.minimize(Decay(jbrnn.lm.Rows(x, Y, Y**2)), Y[:2]),
    "xcm": lambda x: xcm.fit(KEY, x, 2),
    "backprop": lambda x: baselines.backprop(KEY, x, Y),
    "competitive": lambda x: baselines.competitive(KEY, x, 2),
    "upscale": lambda x: upscale.fit(abs(x[:, [0, 1, 2] * 4])),
    "distributed": lambda _: distributed.fit(KEY, X, Y, devices=[OTHER]),
    "spread": lambda _: distributed.spread(fit, devices=[OTHER])(X[None]),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_path_follows_the_data(monkeypatch, name):
    def ask():
        raise Asked(device.default())

    monkeypatch.setattr(device, "on_cpu", ask)
    with pytest.raises(Asked) as asked:
        CALLS[name](jax.device_put(X[:, ::-1], OTHER))
    assert asked.value.args == (OTHER,)


def test_a_model_stays_on_its_datas_device_and_predicts_there(monkeypatch):
    model, asked = fit(jax.device_put(X, OTHER)), set()
    np.testing.assert_allclose(model.log_evidence, fit().log_evidence, 1e-6)
    monkeypatch.setattr(device, "on_cpu", lambda: asked.add(device.default()) or True)
    assert jbrnn.predictive(model, NEW[:17]).std.devices() == asked == {OTHER}
    assert device.default() == jax.devices()[0]


@pytest.mark.parametrize(
    ("line", "root", "name"),
    [
        ("0::/jobs/7/step", ".", "memory.max"),
        ("4:memory:/jobs/7/step", "memory", "memory.limit_in_bytes"),
    ],
)
def test_the_tightest_limit_of_nested_control_groups_counts(
    tmp_path, monkeypatch, line, root, name
):
    for folder, limit in {"jobs": 5000, "jobs/7": 3000, "jobs/7/step": "max", "jobs/8": 1}.items():
        (tmp_path / root / folder).mkdir(parents=True)
        (tmp_path / root / folder / name).write_text(f"{limit}\n")
    (tmp_path / "own").write_text(f"{line}\n")
    monkeypatch.setattr(device, "_CGROUPS", tmp_path)
    monkeypatch.setattr(device, "_OWN_CGROUPS", tmp_path / "own")
    assert device.host_memory() == 3000


def test_a_gpu_takes_all_rows_at_once_only_where_that_is_a_few_gigabytes(monkeypatch):
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    monkeypatch.setattr(device, "memory", lambda: 140 * 10**9)
    assert device.large_chunk_rows(6000, 500_000) == 500_000
    assert device.large_chunk_rows(1500, 4_000_000) * 1500 <= 2**30


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({}, "75% of a GPU's memory, and XLA_PYTHON_CLIENT_MEM_FRACTION sets"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, "50% of a GPU's memory, and XLA_CLIENT_MEM_FRACTION"),
    ],
)
def test_a_lack_of_a_gpus_memory_names_jaxs_share(monkeypatch, environment, words):
    def exhaust():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(device, "on_cpu", lambda: False)
    monkeypatch.setattr(device, "memory", lambda: 10**9)
    monkeypatch.setattr(device.os, "environ", environment)
    with pytest.raises(ValueError, match=words):
        device.require_memory(2 * 10**9, "A fit", "Use fewer rows.")
    with pytest.raises(jax.errors.JaxRuntimeError, match=words):
        device.of_data(exhaust)()
