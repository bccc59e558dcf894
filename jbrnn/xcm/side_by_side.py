"""Runs a fit as five programs, which its first call compiles side by side.

XLA compiles one program mostly on one core, and tracing and compiling it cannot overlap. A fit
that no transform encloses also lets the host see whether the clusters need exact distances, which
are a third of the program and seldom run. They are compiled only then.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax import Array

from jbrnn.runtime import compiling, tuning
from jbrnn.runtime.precision import full_precision
from jbrnn.xcm import exact_steps, program
from jbrnn.xcm.arguments import Arguments
from jbrnn.xcm.points import LOW_DIMENSION, least_variance
from jbrnn.xcm.result import Clusters
from jbrnn.xcm.state import Problem, Rounds, Search, State

# The calls whose parts JAX has compiled. If it has dropped them since, it compiles them in turn.
_compiled_calls: set[Hashable] = set()


def suits(key: Array, arguments: Arguments) -> bool:
    """Returns whether a fit can run in parts: it is not traced, and its rows are on one device.

    Without a sketch, the search's points would be a copy of all rows.
    """
    if jax.config.values["jax_disable_jit"] or compiling.traced(key, arguments):
        return False
    return arguments.options.sketch and len(arguments.x.sharding.device_set) == 1


def fit(key: Array, arguments: Arguments) -> Clusters:
    """Returns what `program.run` does."""
    has_products = arguments.x.size > LOW_DIMENSION * len(arguments.x)
    run = functools.partial(_fit, key, arguments, fast_only=has_products)
    return tuning.with_options(tuning.CLUSTERS, run)


def lacks_exact_distances(problem: Problem, search: Search) -> bool:
    """Returns whether the program has left out exact distances that these clusters need."""
    if not problem.fast_only:
        return False
    least = least_variance(search.variance.dtype, in_half=True)
    return bool(jax.device_get(search.variance) < least)


def _fit(
    key: Array, arguments: Arguments, xla_options: dict[str, Any], *, fast_only: bool
) -> Clusters:
    """Runs the parts. Only those between the first and the last depend on `fast_only`."""
    parts = _parts(**xla_options)
    leaves, structure = jax.tree.flatten((key, arguments))
    types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    call = parts, fast_only, structure, types, arguments.x.sharding
    if call in _compiled_calls:
        placed_key, problem = _set_up(key, arguments)
    else:
        with ThreadPoolExecutor(len(dataclasses.fields(parts))) as pool:
            parts.compile(key, arguments, fast_only, pool)
            placed_key, problem = _set_up(key, arguments)
        _compiled_calls.add(call)
    problem = _with_rows(problem, arguments)
    searched = dataclasses.replace(problem, fast_only=fast_only)

    search = parts.start(placed_key, searched)
    with jax.transfer_guard_device_to_host("allow"):
        search.variance.copy_to_host_async()
    # Rounds on mini-batches are so short that waiting for the variance would cost more than they
    # can waste, so they run while it is on its way.
    if problem.options.search == "mini-batch" or not lacks_exact_distances(searched, search):
        search = search._replace(rounds=parts.relocate(searched, search))
    if lacks_exact_distances(searched, search):
        del search
        return _fit(key, arguments, xla_options, fast_only=False)
    state = parts.descend(searched, search)
    del search  # This frees the sketch.
    return parts.finish(problem, state)


@compiling.program(tuning=tuning.CLUSTERS)
def _set_up(key: Array, arguments: Arguments) -> tuple[Array, Problem]:
    """Returns the key on the rows' device, and the problem without x if that would be a copy."""
    problem = arguments.problem()
    x = problem.data.x
    if x.shape == arguments.x.shape and x.dtype == arguments.x.dtype:
        return key, problem.with_x(None)
    return key, problem


def _with_rows(problem: Problem, arguments: Arguments) -> Problem:
    """Puts back the x that `_set_up` left out."""
    if problem.data.x is None:
        return problem.with_x(arguments.x)
    return problem


@dataclasses.dataclass(frozen=True)
class _Parts:
    """The parts of `program.run`, each under its own `jit`."""

    start: Any
    relocate: Any
    descend: Any
    finish: Any

    def compile(
        self, key: Array, arguments: Arguments, fast_only: bool, pool: ThreadPoolExecutor
    ) -> None:
        """Lowers each part in turn, and leaves the compiling to the pool.

        JAX keeps the results for the calls. A part that fails to compile fails again in its call.
        """
        sharding = None
        if arguments.x.committed:
            sharding = arguments.x.sharding

        def abstract(a: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding, weak_type=a.weak_type)

        def submit(part: Any, *inputs: Any) -> Any:
            inputs = jax.tree.map(abstract, inputs)
            pool.submit(part.lower(*inputs).compile)
            return part.eval_shape(*inputs)

        key, problem = jax.eval_shape(_set_up, key, arguments)
        problem = _with_rows(problem, arguments)
        searched = dataclasses.replace(problem, fast_only=fast_only)
        search = submit(self.start, key, searched)
        submit(self.relocate, searched, search)
        state = submit(self.descend, searched, search)
        submit(self.finish, problem, state)


@functools.cache
def _parts(**xla_options: Any) -> _Parts:
    def jitted(part: Callable[..., Any]) -> Any:
        return jax.jit(full_precision(part), compiler_options=xla_options)

    def relocate(problem: Problem, search: Search) -> Rounds:
        """Returns the rounds alone, since the search's points would be copied."""
        search, _ = program.relocate(problem, search, problem.options.rounds)
        return search.rounds

    def descend(problem: Problem, search: Search) -> State:
        state = program.select(problem, search)
        state, _ = program.descend(problem, state, problem.options.iterations)
        return state

    return _Parts(
        start=jitted(program.start),
        relocate=jitted(relocate),
        descend=jitted(descend),
        finish=jitted(exact_steps.finish),
    )
