"""How hard to search, and which parts of the search to use."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks
from jbrnn.core.trees import pytree, static

_FACTORS = ("epsilon_factor", "tau_factor", "gamma_factor")
_COUNTS = ("iterations", "rounds", "patience")
_SWITCHES = ("relocation", "lloyd", "sketch")


@pytree
class Options:
    """The settings of `xcm.fit`. Each is a scalar.

    `starts`, `stages`, `relocation`, `lloyd` and `sketch` are static: changing one recompiles.

    Attributes:
        starts: How many starts to solve. It is also the size of relocation's population.
        stages: How many smoothed problems each start goes through. 0 turns the smoothing off.
        smoothing: Multiplies the first stage's epsilon, tau and gamma, which otherwise follow
            the clusters' radius.
        epsilon_factor: What epsilon is multiplied by from one stage to the next.
        tau_factor: The same for tau.
        gamma_factor: The same for gamma.
        iterations: The most passes over the rows in one stage, or in one run of Lloyd's steps.
        relocation: Whether to continue from the starts, by moving centres and solving again.
        rounds: The most rounds of relocation. Each tries one move for each member.
        patience: Relocation stops after this many rounds without a better solution. The default
            is 20, or 40 for a problem so small that rounds cost next to nothing.
        lloyd: Whether to use Lloyd's steps. Without them the centres are not exact means, and
            relocation solves by smoothing.
        sketch: Whether the search may work on a small weighted summary (a coreset) of the rows.
    """

    starts: int = static(default=8)
    stages: int = static(default=3)
    smoothing: float | Array = 1.0
    epsilon_factor: float | Array = 0.5
    tau_factor: float | Array = 0.5
    gamma_factor: float | Array = 0.5
    iterations: int | Array = 500
    relocation: bool = static(default=True)
    rounds: int | Array = 60
    patience: int | Array | None = None
    lloyd: bool = static(default=True)
    sketch: bool = static(default=True)

    @classmethod
    def plain(cls, **changes: Any) -> "Options":
        """Plain XCM: one start, smoothed on all rows, with no relocation and no Lloyd's steps.

        Args:
            **changes: Any fields of `Options`, which override the preset's.

        Returns:
            `Options` with 1 start, 5 stages, and `relocation`, `lloyd` and `sketch` off.

        >>> options = Options.plain(lloyd=True)
        >>> options.starts, options.stages, options.relocation, options.lloyd
        (1, 5, False, True)
        """
        settings: dict[str, Any] = {"starts": 1, "stages": 5} | dict.fromkeys(_SWITCHES, False)
        return cls(**settings | changes)


def placed(options: Options, dtype: np.dtype, pairs: int) -> Options:
    """Checks the options, and moves those that are not static to the device.

    `pairs` is the number of rows times k.
    """
    if not isinstance(options, Options):
        raise ValueError(f"options must be a jbrnn.xcm.Options, not {options!r}.")
    if options.patience is None:
        options = dataclasses.replace(options, patience=40 if pairs <= 10_000 else 20)
    checks.whole_number("starts", options.starts, most=4096)
    checks.whole_number("stages", options.stages, least=0, most=1000)
    for name in _SWITCHES:
        checks.switch(name, getattr(options, name))
    if not options.stages and not options.lloyd:
        raise ValueError("With stages=0 and lloyd=False nothing would move the centres. Keep one.")
    checks.within("smoothing", options.smoothing, 0, ends=False)
    for name in _FACTORS:
        checks.within(name, getattr(options, name), 1e-6, 1)
    for name in _COUNTS:
        if not (isinstance(value := getattr(options, name), Array) and value.ndim == 0):
            checks.whole_number(name, value, least=0 if name == "rounds" else 1)
    return _convert_fields(options, checks.place, dtype)


def cast(options: Options, dtype: np.dtype) -> Options:
    """Gives settings that came as JAX arrays their dtypes. Call it inside the compiled program."""
    return _convert_fields(options, jnp.astype, dtype)


def _convert_fields(options: Options, convert: Any, dtype: np.dtype) -> Options:
    dtypes = dict.fromkeys(("smoothing", *_FACTORS), dtype) | dict.fromkeys(_COUNTS, np.dtype("i4"))
    changes = {name: convert(getattr(options, name), kind) for name, kind in dtypes.items()}
    return dataclasses.replace(options, **changes)
