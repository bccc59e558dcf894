import jax
import numpy as np
import pytest

import jbrnn
from jbrnn.core import padding
from jbrnn.core.checks import Named
from jbrnn.posterior import blocks
from jbrnn.sklearn import BRNNRegressor
from tests.cases import NEW, compilations, fit, sample


def test_padding_wastes_little_and_leaves_few_sizes():
    rows = np.arange(1000, 20_000)
    sizes = np.array([padding.size(int(n), 1000) for n in rows])
    assert 1 <= min(sizes / rows) <= max(sizes / rows) <= 17 / 16
    assert len(set(sizes[:1000])) <= 17


def both_ways(x):
    named = Named(x, tuple(f"x{j}" for j in range(x.shape[1])))
    return (named, None), padding.table(named, np.ones(len(x)))


@pytest.mark.parametrize("kernel", [None, "auto"])
def test_the_defaults_follow_the_rows_that_there_were(kernel):
    """The plain network's size follows rows over inputs. Few rows get no length for each input."""
    x, y = sample(rows=20, inputs=30 if kernel else 2)
    short, long = (
        jbrnn.brnn.arguments.parse(
            jax.random.key(0), own, np.resize(y, len(own)), weights=weights, kernel=kernel
        )[0]
        for own, weights in both_ways(x)
    )
    assert len(long.table.x) == 256
    assert long.spec.mean_function == short.spec.mean_function
    assert jax.tree.structure(long.terms) == jax.tree.structure(short.terms)


def test_an_estimators_defaults_follow_its_own_rows_too(monkeypatch):
    def stop(arguments, *_):
        raise StopIteration(len(arguments.table.x), arguments.terms.names)

    monkeypatch.setattr(jbrnn.brnn.driver, "run", stop)
    with pytest.raises(StopIteration) as stopped:
        BRNNRegressor().fit(*sample(rows=20, inputs=30))
    assert stopped.value.args == (256, ("linear", "smooth"))


def test_padded_rows_change_no_fit():
    x, y = sample()
    short, long = (fit(own, np.resize(y, len(own)), weights=w) for own, w in both_ways(x))
    assert short.epochs == long.epochs
    np.testing.assert_allclose(jbrnn.predict(long, NEW), jbrnn.predict(short, NEW), atol=1e-7)


@pytest.mark.usefixtures("programs_stay")
def test_any_number_of_rows_is_one_program():
    model = fit()
    whole = jbrnn.predictive(model, NEW)
    blocks.interval(blocks.predictive(model, NEW[:1], None), 0.9)
    for n in (7, 9000):
        rows = np.arange(n) % len(NEW)
        with compilations() as seen:
            found = blocks.predictive(model, NEW[rows], None)
            low, _ = blocks.interval(found, 0.9)
        assert not seen
        np.testing.assert_allclose(found.std, np.asarray(whole.std)[rows], rtol=1e-10)
        np.testing.assert_allclose(low, np.asarray(whole.interval(0.9)[0])[rows], rtol=1e-9)
