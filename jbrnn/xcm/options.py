"""How hard to search, and which parts of the search to use."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks
from jbrnn.core.trees import pytree, static
from jbrnn.xcm import sketch

_FACTORS = ("epsilon_factor", "tau_factor", "gamma_factor")
_LEAST_COUNTS = {"iterations": 1, "rounds": 0, "patience": 1}
_SWITCHES = ("relocation", "lloyd", "sketch")
_SEARCHES = ("auto", "genetic", "split-merge", "mini-batch")

# Past either, a population costs far more than it gains. Work is a pass's multiplications.
_GENETIC_CLUSTERS = 256
_GENETIC_WORK = 10**8
_SAMPLE = 256  # The least default for a sketch's rows for each centre.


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
            nothing. The other searches count them in all, and allow 6.
        lloyd: Whether to use Lloyd's steps. Without them the centres are not exact means, and
            relocation solves by smoothing.
        sketch: Whether the search may work on a small weighted summary (a coreset) of the rows.
        search: "genetic" breeds a population, and finds the best minima of small problems.
            "split-merge" moves many centres of one solution at a time, and suits large ones.
            "mini-batch" does that on fresh batches of the rows, which is quicker still. It stands
            for "split-merge" where a sketch would not be a sample, and with smoothing, initial
            centres, or no relocation. "auto" chooses between the first two from the shapes.
        sample: The sketch's rows for each centre. The default is up to 4,096 for the split-merge
            search, and 256 for the others. A mini-batch has an eighth to a half as many.
        tolerance: Lloyd's last steps end when one lowers the inertia by less than this share. The
            default is 1e-9 after the genetic search, and 1e-6 after the others, in which a round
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
        """Returns the preset that takes about as long as k-means: a few rounds and no smoothing.

        Args:
            **changes: Any fields of `Options`, which override the preset's.

        Returns:
            `Options` for the mini-batch search, with a tolerance of 0.0002. It stops after the
            first round that gains under 1%, or after 8.

        >>> options = Options.quick(rounds=10)
        >>> options.search, options.stages, options.rounds
        ('mini-batch', 0, 10)
        """
        preset = cls(
            search="mini-batch",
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
        """Returns the preset for plain XCM: one start that is smoothed on all rows, and no more.

        Args:
            **changes: Any fields of `Options`, which override the preset's.

        Returns:
            `Options` with 1 start, 5 stages, and `relocation`, `lloyd` and `sketch` off.

        >>> options = Options.plain(lloyd=True)
        >>> options.starts, options.stages, options.relocation, options.lloyd
        (1, 5, False, True)
        """
        preset = cls(starts=1, stages=5, relocation=False, lloyd=False, sketch=False)
        return dataclasses.replace(preset, **changes)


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
    if options.search in ("split-merge", "mini-batch") and not options.lloyd:
        raise ValueError(f'The {options.search} search needs Lloyd\'s steps. Use search="genetic".')
    if options.sample is not None:
        checks.whole_number("sample", options.sample)
    options = _completed(options, x, k)
    checks.within("tolerance", options.tolerance, 0, 1)
    checks.within("smoothing", options.smoothing, 0, ends=False)
    for name in _FACTORS:
        checks.within(name, getattr(options, name), 1e-6, 1)
    for name, least in _LEAST_COUNTS.items():
        value = getattr(options, name)
        if not (isinstance(value, Array) and value.ndim == 0):
            checks.whole_number(name, value, least=least)
    return _convert_fields(options, _as_array, dtype)


def cast(options: Options, dtype: np.dtype) -> Options:
    """Gives settings that came as JAX arrays their dtypes. Call it inside the compiled program."""
    return _convert_fields(options, jnp.astype, dtype)


def without_mini_batches(options: Options) -> Options:
    """Returns the options with the split-merge search in the place of the mini-batch one."""
    if isinstance(options, Options) and options.search == "mini-batch":
        return dataclasses.replace(options, search="split-merge")
    return options


def genetic_patience(pairs: int) -> int:
    """Returns the genetic search's default patience, given the number of rows times k."""
    if pairs <= 10_000:
        return 40
    return 20


def _completed(options: Options, x: Shape, k: int) -> Options:
    """Chooses the search, and gives the settings that are None that search's defaults."""
    search = _search(options, x, k)
    defaults: dict[str, Any] = {"patience": 6, "sample": _SAMPLE, "tolerance": 1e-6}
    if search == "genetic":
        defaults["patience"] = genetic_patience(x.rows * k)
        defaults["tolerance"] = 1e-9
    if search == "split-merge":
        defaults["sample"] = _split_merge_sample(x, k)
    missing = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    return dataclasses.replace(options, search=search, **missing)


def _search(options: Options, x: Shape, k: int) -> str:
    """Returns the name of the search that runs."""
    if options.search == "auto":
        work = min(x.rows, sketch.fine_draws(k, _SAMPLE)) * k * (x.columns + 8)
        is_large = k > _GENETIC_CLUSTERS or work > _GENETIC_WORK
        one_solution_will_do = options.lloyd and (options.relocation or options.starts == 1)
        if is_large and one_solution_will_do:
            return "split-merge"
        return "genetic"
    if options.search == "mini-batch":
        # Batches gain nothing over a sketch that holds all rows, or cells of them.
        draws = sketch.fine_draws(k, options.sample or _SAMPLE)
        is_sampled = options.sketch and sketch.is_sample(x.rows, x.columns, draws)
        if options.stages or not (is_sampled and options.relocation):
            return "split-merge"
    return options.search


def _split_merge_sample(x: Shape, k: int) -> int:
    """Returns the split-merge search's default for the sketch's rows for each centre."""
    # Every shard holds the sketch, and every batch of a stream adds to all of it.
    room = min(2**27 // x.columns, x.shard_rows) // k
    sample = min(4096, max(_SAMPLE, room))
    # A sketch of over half of the rows would save little, and be a large copy.
    if x.rows <= 2 * sample * k:
        return 2 * sample
    return sample


def _as_array(value: Any, dtype: np.dtype) -> Array | np.ndarray:
    """Returns a setting as an array. One that came from the host stays there until the call."""
    if isinstance(value, Array):
        return value
    return np.asarray(value, dtype)


def _convert_fields(options: Options, convert: Any, dtype: np.dtype) -> Options:
    """Applies `convert(value, its dtype)` to every traced setting."""
    changes = {}
    for name in ("smoothing", "tolerance", *_FACTORS):
        changes[name] = convert(getattr(options, name), dtype)
    for name in _LEAST_COUNTS:
        changes[name] = convert(getattr(options, name), np.dtype("i4"))
    return dataclasses.replace(options, **changes)
