"""How hard to search, and which parts of the search to use."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks
from jbrnn.core.trees import pytree, static

_FACTORS = ("epsilon_factor", "tau_factor", "gamma_factor")
_COUNTS = ("iterations", "rounds", "patience")
_SWITCHES = ("relocation", "lloyd", "sketch")
_SEARCHES = ("auto", "genetic", "split-merge")

# Past either, a population costs far more than it gains. Work is a pass's multiplications.
_GENETIC_CLUSTERS, _GENETIC_WORK = 256, 10**8


class Shape(NamedTuple):
    """The size of a table, which may be split into shards."""

    rows: int
    columns: int
    shard_rows: int


@pytree
class Options:
    """The settings of `xcm.fit`. Each is a scalar.

    `starts`, `stages`, `relocation`, `lloyd`, `sketch`, `search` and `sample` are static: changing
    one recompiles.

    Attributes:
        starts: How many starts the genetic search solves, which is the size of its population.
        stages: How many smoothed problems each start goes through. 0 turns the smoothing off.
        smoothing: Multiplies the first stage's epsilon, tau and gamma, which otherwise follow
            the clusters' radius.
        epsilon_factor: What epsilon is multiplied by from one stage to the next.
        tau_factor: The same for tau.
        gamma_factor: The same for gamma.
        iterations: The most passes over the rows in one stage, or in one run of Lloyd's steps.
        relocation: Whether to continue from the starts, by moving centres and solving again.
        rounds: The most rounds of relocation.
        patience: Relocation stops after this many rounds without a better solution. The genetic
            search counts them in a row, and by default allows 20, or 40 where rounds cost next to
            nothing. The split-merge search counts them in all, and allows 6.
        lloyd: Whether to use Lloyd's steps. Without them the centres are not exact means, and
            relocation solves by smoothing.
        sketch: Whether the search may work on a small weighted summary (a coreset) of the rows.
        search: "genetic" breeds a population, and finds the best minima of small problems.
            "split-merge" moves many centres of one solution at a time, and suits large ones.
            "auto" chooses from the shapes.
        sample: The sketch's rows for each centre. The default is 256 for the genetic search, and
            up to 4,096 for the other.
        tolerance: Lloyd's last steps end when one lowers the inertia by less than this share. The
            default is 1e-9 after the genetic search, and 1e-6 after the other, in which a round
            must also gain 50 times this to count as better.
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
    search: str = static(default="auto")
    sample: int | None = static(default=None)
    tolerance: float | Array | None = None

    @classmethod
    def quick(cls, **changes: Any) -> "Options":
        """For about the time that k-means takes: a few rounds on a small sketch, and no smoothing.

        Args:
            **changes: Any fields of `Options`, which override the preset's.

        Returns:
            `Options` for the split-merge search, with a tolerance of 0.0002. It stops after the
            first round that gains under 1%, or after 8.

        >>> options = Options.quick(rounds=10)
        >>> options.search, options.stages, options.rounds
        ('split-merge', 0, 10)
        """
        preset = cls(
            search="split-merge",
            starts=1,
            stages=0,
            rounds=8,
            patience=1,
            sample=256,
            tolerance=2e-4,
        )
        return dataclasses.replace(preset, **changes)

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


def checked(options: Options, dtype: np.dtype, x: Shape, k: int) -> Options:
    """Checks the options, fills in those left open, and makes the traced ones arrays."""
    if not isinstance(options, Options):
        raise ValueError(f"options must be a jbrnn.xcm.Options, not {options!r}.")
    checks.whole_number("starts", options.starts, most=4096)
    checks.whole_number("stages", options.stages, least=0, most=1000)
    for name in _SWITCHES:
        checks.switch(name, getattr(options, name))
    if not options.stages and not options.lloyd:
        raise ValueError("With stages=0 and lloyd=False nothing would move the centres. Keep one.")
    checks.choice("search", options.search, _SEARCHES)
    if options.search == "split-merge" and not options.lloyd:
        raise ValueError('The split-merge search needs Lloyd\'s steps. Use search="genetic".')
    options = _completed(options, x, k)
    checks.whole_number("sample", options.sample)
    checks.within("tolerance", options.tolerance, 0, 1)
    checks.within("smoothing", options.smoothing, 0, ends=False)
    for name in _FACTORS:
        checks.within(name, getattr(options, name), 1e-6, 1)
    for name in _COUNTS:
        if not (isinstance(value := getattr(options, name), Array) and value.ndim == 0):
            checks.whole_number(name, value, least=0 if name == "rounds" else 1)
    return _convert_fields(options, _as_array, dtype)


def cast(options: Options, dtype: np.dtype) -> Options:
    """Gives settings that came as JAX arrays their dtypes. Call it inside the compiled program."""
    return _convert_fields(options, jnp.astype, dtype)


def genetic_patience(pairs: int) -> int:
    """The default, given the number of rows times k."""
    return 40 if pairs <= 10_000 else 20


def _completed(options: Options, x: Shape, k: int) -> Options:
    search = options.search
    if search == "auto":
        work = min(x.rows, max(32768, 256 * k)) * k * (x.columns + 8)
        large = k > _GENETIC_CLUSTERS or work > _GENETIC_WORK
        single = options.lloyd and (options.relocation or options.starts == 1)
        search = "split-merge" if large and single else "genetic"
    sample = 256
    if search == "split-merge":
        # Every shard holds the sketch, and every batch of a stream adds to all of it.
        room = min(2**27 // x.columns, x.shard_rows) // k
        # A sketch of over half of the rows would save little, and be a large copy.
        sample = min(4096, max(256, room))
        sample *= 2 if x.rows <= 2 * sample * k else 1
    defaults: dict[str, Any] = {
        "patience": 6 if search == "split-merge" else genetic_patience(x.rows * k),
        "sample": sample,
        "tolerance": 1e-9 if search == "genetic" else 1e-6,
    }
    open_ = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    return dataclasses.replace(options, search=search, **open_)


def _as_array(value: Any, dtype: np.dtype) -> Array | np.ndarray:
    """One of the host stays there until the call."""
    return value if isinstance(value, Array) else np.asarray(value, dtype)


def _convert_fields(options: Options, convert: Any, dtype: np.dtype) -> Options:
    dtypes = dict.fromkeys(("smoothing", "tolerance", *_FACTORS), dtype) | dict.fromkeys(
        _COUNTS, np.dtype("i4")
    )
    changes = {name: convert(getattr(options, name), kind) for name, kind in dtypes.items()}
    return dataclasses.replace(options, **changes)
