"""Random sparse problems, and their minimum and errors by dense algebra alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree


def sighting(p, row):
    seen = jnp.sin(p["hubs"]["turn"] @ row["x"]) * p["leaves"] + p["hubs"]["shift"]
    return p["gain"] * seen + p["level"] * row["x"][:2] + p["leaves"] - row["y"]


def link(p, y):
    first, second = p["leaves"]
    return first - jnp.tanh(second) - y


FUNCTIONS = {"sightings": sighting, "links": link}


def problem(seed, leaves=40, hubs=5):
    """Returns the arguments for blocks of 2 and of 4 + 1 numbers, and three shared ones.

    Some links join a leaf to itself, and the last leaf is in no row.
    """
    rng = np.random.default_rng(seed)
    truth = {
        "leaves": rng.normal(size=(leaves + 1, 2)),
        "hubs": {"turn": rng.normal(0, 0.4, (hubs, 4)), "shift": rng.normal(size=hubs)},
        "gain": np.array(0.5),
        "level": rng.normal(size=2),
    }
    index = {
        "sightings": {
            "leaves": rng.permutation(np.arange(4 * leaves) % leaves),
            "hubs": rng.integers(hubs, size=4 * leaves),
        },
        "links": {"leaves": rng.integers(leaves, size=(leaves, 2))},
    }
    index["links"]["leaves"][0] = 3
    x = rng.normal(size=(4 * leaves, 4))
    rows = {"sightings": {"x": x, "y": np.zeros((4 * leaves, 2))}, "links": np.zeros((leaves, 2))}
    exact = jax.device_get(residuals(truth, rows, index))
    rows["sightings"]["y"] = exact["sightings"] + rng.normal(0, 0.02, (4 * leaves, 2))
    rows["links"] = exact["links"] + rng.normal(0, 0.1, (leaves, 2))
    start = jax.tree.map(lambda a: a + rng.normal(0, 0.1, a.shape), truth)
    return {"params": start, "rows": rows, "index": index}


@jax.jit
def residuals(params, rows, index):
    def of_row(function, row, at):
        blocks = {name: jax.tree.map(lambda a, i=i: a[i], params[name]) for name, i in at.items()}
        return function(params | blocks, row)

    return {
        name: jax.vmap(lambda row, at, f=function: of_row(f, row, at))(rows[name], index[name])
        for name, function in FUNCTIONS.items()
    }


@jax.jit
def linearized(params, rows, index):
    """Returns the flat residuals and the whole Jacobian of each set."""
    flat, unravel = ravel_pytree(params)

    def by_set(flat):
        return [a.ravel() for a in jax.tree.leaves(residuals(unravel(flat), rows, index))]

    return by_set(flat), jax.jacfwd(by_set)(flat)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def sandwich(values, jacobians):
    """Returns the covariance when each set has a variance of its own."""
    inverse = np.linalg.pinv(sum(j.T @ j for j in jacobians), hermitian=True)
    middle = 0
    for r, j in zip(values, jacobians, strict=True):
        middle += r @ r / (len(r) - np.trace(j @ inverse @ j.T)) * j.T @ j
    return inverse @ middle @ inverse
