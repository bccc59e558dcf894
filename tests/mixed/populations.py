"""Simulated data for mixed models."""

import numpy as np
import pandas as pd


def herd(size, seed=0, herds=8):
    """Returns a pedigree of five generations, two records of each later animal, and true values.

    The animals' variances are 0.4 and 0.3 with the covariance 0.2, the dams' 0.3, the herds' 0.5
    and the residuals' 0.6 and 0.5. A quarter of the records lack fat.
    """
    rng = np.random.default_rng(seed)
    born = size // 5
    parents = np.zeros((size, 2), int)
    factor = np.linalg.cholesky([[0.4, 0.2, -0.1], [0.2, 0.3, 0], [-0.1, 0, 0.3]])
    values = rng.normal(size=(size, 3)) @ factor.T
    for start in range(born, size, born):
        sires = start - 1 - 2 * rng.integers(max(4, born // 20), size=born)
        dams = start - 2 - 2 * rng.integers(born // 2, size=born)
        parents[start : start + born] = 1 + np.c_[sires, dams]
        values[start : start + born] *= 0.5**0.5
        values[start : start + born] += (values[sires] + values[dams]) / 2
    pedigree = pd.DataFrame(
        {"animal": 1 + np.arange(size), "sire": parents[:, 0], "dam": parents[:, 1]}
    )

    animal = np.repeat(np.arange(born, size), 2)
    n = len(animal)
    place = rng.integers(herds, size=n)
    age = rng.normal(size=n)
    shared = 0.3 * age + rng.normal(0, 0.5**0.5, herds)[place]
    y = 20 + shared[:, None] + values[animal, :2] + rng.normal(size=(n, 2)) * np.sqrt([0.6, 0.5])
    records = pd.DataFrame(
        {
            "animal": 1 + animal,
            "dam": parents[animal, 1],
            "herd": [f"h{each}" for each in place],
            "age": age,
            "milk": y[:, 0],
            "fat": np.where(rng.random(n) < 0.25, np.nan, y[:, 1]),
            "weaning": y[:, 0] + values[parents[animal, 1] - 1, 2],
        }
    )
    return pedigree, records, values


def trial(seed=0):
    """Returns 20 varieties in 3 sites with 2 blocks each, where a tenth of the plots was lost."""
    rng = np.random.default_rng(seed)
    variety, site, block = np.indices((20, 3, 2)).reshape(3, -1)
    dose = rng.uniform(50, 150, 120)
    effects = rng.normal(size=(20, 2)) @ [[1, 0.004], [0, 0.01]]
    y = 5 + site + 0.02 * dose + effects[variety, 0] + effects[variety, 1] * (dose - 100)
    y += (
        rng.normal(0, 0.5, (3, 2))[site, block]
        + rng.normal(size=120) * np.array([0.3, 0.6, 1])[site]
    )
    frame = pd.DataFrame({"variety": [f"V{each:02}" for each in variety], "block": block + 1})
    frame = frame.assign(site=np.array(["Ash", "Elm", "Oak"])[site], dose=dose, y=y)
    return frame[rng.random(120) > 0.1].reset_index(drop=True)


def genotypes(pedigree, markers, seed=0):
    """Returns allele counts by animal, dropped down the pedigree without linkage."""
    rng = np.random.default_rng(seed)
    strands = rng.random((len(pedigree) + 1, 2, markers)) < rng.uniform(0.2, 0.8, markers)
    for animal, sire, dam in pedigree[pedigree.sire > 0].to_numpy():
        for j, parent in enumerate((sire, dam)):
            strands[animal, j] = np.choose(rng.integers(2, size=markers), strands[parent])
    names = [f"m{j}" for j in range(markers)]
    return pd.DataFrame(strands[1:].sum(axis=1), pedigree.animal, names)
