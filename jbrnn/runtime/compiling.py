"""`jax.jit` for the package's programs: with exact products, XLA's options, and the cache."""

import concurrent.futures
import functools
import inspect
import operator
import pathlib
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import jax
import jaxlib
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, Sharding
from jax.stages import Compiled, Lowered

from jbrnn.runtime import cache, device, process
from jbrnn.runtime.precision import full_precision
from jbrnn.runtime.tuning import ONCE, Tuning, options, with_options

T = TypeVar("T")

_MAPS = pathlib.Path("/proc/self/maps")
_MOST_MAPS = pathlib.Path("/proc/sys/vm/max_map_count")

# This process's part of the cache. A future is a program that a thread is compiling.
_loaded: dict[Hashable, Compiled | Future[Compiled]] = {}
# Without the cache, JAX holds the programs. These are the hashes of the calls that were prepared.
_prepared: set[int] = set()


class Program(Generic[T]):
    """A compiled function.

    Only the outermost `jit` may have options or come from the cache, so under a caller's
    transform it goes without. With `tuning`, settings may be NumPy scalars, which are sent to the
    device once for each value.
    """

    def __init__(
        self,
        function: Callable[..., T],
        tuning: Tuning = (),
        static: Sequence[str] = (),
        donate: Sequence[str] = (),
    ) -> None:
        @functools.cache
        def traceable(classes: int) -> Callable[..., T]:
            """JAX keeps its traces by function, so each set of classes gets a copy of this one."""

            @functools.wraps(function)
            def copy(*args: Any, **kwargs: Any) -> T:
                _require_right_sums()
                _release_memory_maps()
                return full_precision(function)(*args, **kwargs)

            return copy

        @functools.cache
        def jitted(classes: int, **chosen: Any) -> Any:
            return jax.jit(
                traceable(classes),
                static_argnames=static,
                donate_argnames=donate,
                compiler_options=chosen,
            )

        functools.update_wrapper(self, function)
        self._function = function
        self._jitted_by_classes = jitted
        self._tuning = tuning
        self._static = static
        self._names = tuple(inspect.signature(function).parameters)
        self._under_way: list[Future[Compiled]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> T:
        def run(chosen: dict[str, Any]) -> T:
            if not cache.is_enabled():
                self._wait_for_threads()
                return self._jitted(args, kwargs, **chosen)(*args, **kwargs)
            listed, named = self._arrays(args, kwargs)
            return self._compiled(args, kwargs, chosen)(*listed, **named)

        process.require_threads()
        if not (self._tuning or cache.is_enabled()):
            return self._jitted(args, kwargs)(*args, **kwargs)
        # Settings go from the host to the default device, and from there to any others.
        with (
            jax.transfer_guard_host_to_device("allow"),
            jax.transfer_guard_device_to_device("allow"),
        ):
            if traced(args, kwargs):
                return self._jitted(args, kwargs)(*args, **kwargs)
            if self._tuning:
                args, kwargs = self._with_placed_scalars(args, kwargs)
            return with_options(self._tuning, run)

    def prepare(self, *args: Any) -> Any:
        """Starts to compile a call in a thread, and returns the shapes of its results.

        The next stage of a fit can be traced from those meanwhile. If there is nothing to compile,
        this returns None.
        """
        if jax.config.values["jax_disable_jit"]:
            return None
        chosen = options(self._tuning, device.platform())
        if cache.is_enabled():
            key, lowered, path = self._looked_up(args, {}, chosen)
            if lowered is None:
                return None
            _loaded[key] = _in_thread(cache.compile_into, path, lowered)
        else:
            digest = hash(self._key(args, {}, chosen))
            if digest in _prepared:
                return None
            # JAX keeps what the thread compiles, and finds it again when the call is made.
            self._under_way.append(_in_thread(self._lowered(args, {}, chosen).compile))
            _prepared.add(digest)
        return _placed_like(self._jitted(args, {}, **chosen).eval_shape(*args), args)

    def _wait_for_threads(self) -> None:
        """Waits for what `prepare` has started. The call itself reports any failure."""
        futures, self._under_way = self._under_way, []
        concurrent.futures.wait(futures)

    def _jitted(self, args: Any, kwargs: Any, **chosen: Any) -> Any:
        """Returns the `jit` for a call.

        JAX 0.10 may take one of a user's dataclasses for another that has the same fields. Their
        structures are equal, but the hashes of those differ.
        """
        classes = 0
        if jax.__version_info__ < (0, 11):
            classes = hash(jax.tree.structure(self._arrays(args, kwargs)))
        return self._jitted_by_classes(classes, **chosen)

    def _compiled(self, args: Any, kwargs: Any, chosen: dict[str, Any]) -> Compiled:
        key, lowered, path = self._looked_up(args, kwargs, chosen)
        compiled = cache.compile_into(path, lowered) if lowered else _loaded.get(key)
        if isinstance(compiled, Future):
            _loaded.pop(key, None)  # A failure is not kept.
            compiled = compiled.result()
        if compiled is None:  # Another thread has just released it.
            return self._compiled(args, kwargs, chosen)
        _loaded[key] = compiled
        return compiled

    def _looked_up(
        self, args: Any, kwargs: Any, chosen: dict[str, Any]
    ) -> tuple[Hashable, Lowered | None, pathlib.Path | None]:
        """Returns a call's key in `_loaded`, and what to compile if no cache has it."""
        key = self._key(args, kwargs, chosen)
        if key in _loaded:
            return key, None, None
        _release_memory_maps()
        call, _ = key
        path = cache.entry(call)
        saved = path and cache.load(path)
        if saved:
            _loaded[key] = saved
            return key, None, None
        return key, self._lowered(args, kwargs, chosen), path

    def _key(self, args: Any, kwargs: Any, chosen: dict[str, Any]) -> tuple[Hashable, Hashable]:
        """Returns all that decides a call's program: the call's own part, and JAX's settings."""
        leaves, structure = jax.tree.flatten(self._arrays(args, kwargs))
        static = map((dict(zip(self._names, args, strict=False)) | kwargs).get, self._static)
        call = self._function, structure, *map(_type, leaves), *static, *chosen.items()
        return call, cache.settings()

    def _lowered(self, args: Any, kwargs: Any, chosen: dict[str, Any]) -> Lowered:
        with process.without_garbage_collection():
            return self._jitted(args, kwargs, **chosen).lower(*args, **kwargs)

    def _with_placed_scalars(self, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        def placed(name: str, value: Any) -> Any:
            return value if name in self._static else jax.tree.map(_placed, value)

        named = {name: placed(name, value) for name, value in kwargs.items()}
        return tuple(map(placed, self._names, args)), named

    def _arrays(self, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        """Returns the arguments that are not static."""
        named = zip(self._names, args, strict=False)
        return (
            [value for name, value in named if name not in self._static],
            {name: value for name, value in kwargs.items() if name not in self._static},
        )


def program(
    *static: str, tuning: Tuning = (), donate: Sequence[str] = ()
) -> Callable[[Callable[..., T]], Program[T]]:
    """Makes a function a `Program`, with these arguments static."""
    return functools.partial(Program, tuning=tuning, static=static, donate=donate)


def traced(*arguments: Any) -> bool:
    """Returns whether this is under a transform. Under `jit`, placing any array gives a tracer."""
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, Array)]
    if any(isinstance(each, jax.core.Tracer) for each in arrays):
        return True
    # Placing the numbers that a device has already is much quicker than sending it anything.
    plain = (a for a in arrays if isinstance(a.dtype, np.dtype) and a.is_fully_addressable)
    return isinstance(jax.device_put(next(plain, np.empty(0, bool))), jax.core.Tracer)


def is_on_one_device(arguments: Any) -> bool:
    """Returns whether this is under no transform, and no array is spread over several devices."""
    if traced(arguments):
        return False
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, Array)]
    return all(_is_single(each.sharding) for each in arrays)


def key(seed: int) -> Array:
    """Returns `jax.random.key`, which is a program too."""
    return _key(np.int64(seed))


@program(tuning=ONCE)
def _key(seed: Array) -> Array:
    return jax.random.key(seed)


def _placed(leaf: Any) -> Any:
    """Places a NumPy scalar once. Sending a fit's settings to a GPU takes about 0.6 ms."""
    if not isinstance(leaf, np.ndarray | np.generic) or leaf.ndim:
        return leaf
    value = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
    on_device = _scalar(value.tobytes(), value.dtype, device.default())
    if on_device.is_deleted():
        return leaf
    return on_device


@functools.lru_cache(256)
def _scalar(value: bytes, dtype: np.dtype, default: jax.Device) -> Array:
    return jax.device_put(np.frombuffer(value, dtype).reshape(()))


def _in_thread(compile: Callable[..., Compiled], *arguments: Any) -> Future[Compiled]:
    thread = concurrent.futures.ThreadPoolExecutor(1)
    future = thread.submit(compile, *arguments)
    thread.shutdown(wait=False)
    return future


def _type(leaf: Any) -> Hashable:
    abstract = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return abstract.shape, abstract.dtype, abstract.weak_type, _commitment(leaf)


def _commitment(leaf: Any) -> Sharding | None:
    """Returns where an array, or a shape that stands for one, is bound to stay."""
    if isinstance(leaf, jax.ShapeDtypeStruct) or getattr(leaf, "committed", False):
        return leaf.sharding
    return None


def _is_single(sharding: Sharding) -> bool:
    """Returns whether it names one device and no mesh, and so suits an array of any shape."""
    return len(sharding.device_set) == 1 and not isinstance(sharding, NamedSharding)


def _placed_like(shapes: T, arguments: Any) -> T:
    """Commits a call's results to the device that any of its arguments is committed to."""
    for sharding in map(_commitment, jax.tree.leaves(arguments)):
        if sharding is not None and _is_single(sharding):
            return jax.tree.map(operator.methodcaller("update", sharding=sharding), shapes)
    return shapes


def _require_right_sums() -> None:
    """Refuses a compiler that gets a large sum wrong when it is fused with the steps around it.

    The option that switches this fusion off cannot reach a caller's `jit`.
    """
    if jaxlib.__version__ == "0.10.2" and device.platform() == "cpu":
        raise ValueError(
            "JAX 0.10.2 computes some large sums wrongly on a CPU, so a fit could be wrong. "
            'Run: pip install --upgrade "jax!=0.10.2" "jaxlib!=0.10.2"'
        )


def _release_memory_maps() -> None:
    """A program holds hundreds of them, and a process aborts at Linux's limit, by default 65,530.

    JAX's caches keep thousands of programs, so they are emptied at two thirds of that limit.
    """
    if _are_maps_scarce(int(time.monotonic())):
        _loaded.clear()
        _prepared.clear()
        jax.clear_caches()
        _are_maps_scarce.cache_clear()


@functools.lru_cache(1)
def _are_maps_scarce(second: int) -> bool:
    """Counted once a second, since that can take longer than a trace."""
    if not _MOST_MAPS.exists():
        return False
    return _MAPS.read_bytes().count(b"\n") > int(_MOST_MAPS.read_text()) * 2 / 3
