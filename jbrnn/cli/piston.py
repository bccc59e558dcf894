"""The demo's problem: how long a piston in a cylinder takes for one cycle.

The formula and the ranges of its seven inputs are those of the piston simulator in Kenett and
Zacks, Modern Industrial Statistics (1998). The noise of measurement is ours.
"""

import numpy as np
import pandas as pd

RANGES = {
    "mass": (30, 60),  # kg
    "surface area": (0.005, 0.020),  # m^2
    "gas volume": (0.002, 0.010),  # m^3
    "spring stiffness": (1000, 5000),  # N/m
    "air pressure": (90_000, 110_000),  # N/m^2
    "air temperature": (290, 296),  # K
    "gas temperature": (340, 360),  # K
}
NOISE = 10.0  # The standard deviation of a measurement, in ms.


def cycle_time(pistons: pd.DataFrame) -> np.ndarray:
    """Computes each piston's exact cycle time, in ms."""
    mass, area, gas_volume, spring, pressure, air_temperature, gas_temperature = (
        pistons[name].to_numpy() for name in RANGES
    )
    gas_energy = pressure * gas_volume * air_temperature / gas_temperature
    force = pressure * area + 19.62 * mass - spring * gas_volume / area
    volume = area / (2 * spring) * (np.sqrt(force**2 + 4 * spring * gas_energy) - force)
    stiffness = spring + area**2 * gas_energy / volume**2
    return 1000 * 2 * np.pi * np.sqrt(mass / stiffness)


def measure(rng: np.random.Generator, count: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Returns pistons drawn uniformly from the ranges, and their cycle times with normal noise."""
    pistons = pd.DataFrame({name: rng.uniform(*ends, count) for name, ends in RANGES.items()})
    return pistons, cycle_time(pistons) + rng.normal(0, NOISE, count)


def along(name: str, count: int) -> pd.DataFrame:
    """Returns pistons that span one input's range, with the others at the middle of theirs."""
    middles = {other: np.full(count, np.mean(ends)) for other, ends in RANGES.items()}
    return pd.DataFrame(middles | {name: np.linspace(*RANGES[name], count)})


def importances(pistons: pd.DataFrame) -> pd.Series:
    """Computes from the formula what an estimator's `feature_importances_` estimates.

    That is the root mean square of the cycle time's derivative in each input, times the input's
    standard deviation, as a share of the sum over the inputs.
    """
    exact = cycle_time(pistons)
    relevance = {}
    for name, column in pistons.items():
        moved = pistons.assign(**{name: column + 1e-6 * column.std()})
        relevance[name] = np.linalg.norm(cycle_time(moved) - exact)
    return pd.Series(relevance) / sum(relevance.values())
