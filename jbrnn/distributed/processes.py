"""The devices that share a fit, and how their processes come to agree.

Each host runs one process. Processes that took different paths would wait for each other for ever.
So whatever can fail on one of them, or can differ between them, goes through `Processes.ask`.
"""

import dataclasses
import functools
import json
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

P = ParamSpec("P")
T = TypeVar("T")

Devices: TypeAlias = int | Sequence[jax.Device] | None

AXIS = "jbrnn"  # The name of the mapped axis that the devices or the batches lie along.

_SHORTEST_MESSAGE = 1024  # Each length is compiled, so messages are padded to a few lengths.


@dataclasses.dataclass(frozen=True)
class Processes:
    """The processes of a fit, as one of them sees them.

    Attributes:
        devices: The devices of all of them, process by process.
    """

    devices: tuple[jax.Device, ...]

    @classmethod
    def of(cls, devices: Devices) -> "Processes":
        """Returns the processes that a `devices` argument names, after checking it."""
        chosen = _chosen_devices(devices)
        if len(set(chosen)) < len(chosen):
            raise ValueError("devices names a device twice.")
        ranks = {device.process_index for device in chosen}
        if ranks != {jax.process_index()} and len(ranks) != jax.process_count():
            raise ValueError(
                "devices must be this process's own, or include some of every process."
            )
        return cls(tuple(sorted(chosen, key=lambda device: device.process_index)))

    @property
    def local(self) -> list[jax.Device]:
        """This process's devices."""
        return [device for device in self.devices if device.process_index == jax.process_index()]

    @property
    def is_alone(self) -> bool:
        """Whether this process is the only one."""
        return len(self.local) == len(self.devices)

    @property
    def rank(self) -> int:
        """This process's place among them."""
        if self.is_alone:
            return 0
        return jax.process_index()

    @property
    def mesh(self) -> jax.sharding.Mesh:
        """All devices, along `AXIS`."""
        return jax.sharding.Mesh(np.array(self.devices), (AXIS,))

    def ask(self, question: Callable[[], T]) -> list[T]:
        """Calls a function in every process, and returns all their answers in order.

        Answers travel between processes as JSON. If the function raises in one process, this
        raises in all of them.
        """
        if self.is_alone:
            return [question()]
        try:
            answer = question()
        except Exception as error:
            self._exchange({"error": f"{type(error).__name__}: {error}"})
            raise
        replies = self._exchange({"answer": answer})
        for rank, reply in enumerate(replies):
            if "error" in reply:
                raise RuntimeError(f"Process {rank} stopped the fit with {reply['error']}")
        return [reply["answer"] for reply in replies]

    def attempt(self, work: Callable[[], T]) -> T:
        """Returns this process's result of some work, once the work has succeeded in all."""
        results: list[T] = []
        self.ask(lambda: results.append(work()))
        return results[0]

    def anywhere(self, question: Callable[[], list[bool]]) -> list[bool]:
        """Returns for each of several conditions whether it holds in any process."""
        by_condition = zip(*self.ask(question), strict=True)
        return [any(answers) for answers in by_condition]

    def require_same(self, describe: Callable[[], dict[str, Any]]) -> None:
        """Raises unless all processes give the same entries. The error names those that differ."""
        if self.is_alone:
            return
        first, *others = self.ask(describe)
        differing = []
        for name, value in first.items():
            if any(other[name] != value for other in others):
                differing.append(name)
        if differing:
            raise ValueError(f"Every process must pass the same {' and '.join(differing)}.")

    def stacked(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Returns each array of every process, along a new first axis."""
        if self.is_alone:
            return [array[None] for array in arrays]
        return multihost_utils.process_allgather(arrays)

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        """Sends a message to all processes, and returns every process's message."""
        text = json.dumps(message).encode()
        (lengths,) = self.stacked([np.array(len(text), np.int32)])
        padded_length = max(_SHORTEST_MESSAGE, 2 ** int(lengths.max()).bit_length())
        (texts,) = self.stacked([np.frombuffer(text.ljust(padded_length), np.uint8)])
        return [json.loads(received.tobytes()) for received in texts]


def explaining_lost_processes(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function say in plain words what a failed exchange between processes means."""

    @functools.wraps(function)
    def explained(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if jax.process_count() == 1 or not re.search(r"\b(Gloo|NCCL)\b", str(error)):
                raise
            raise RuntimeError(
                "Another process has stopped, or cannot be reached. Start them all again: a fit "
                "with a checkpoint goes on from it."
            ) from error

    return explained


def _chosen_devices(devices: Devices) -> list[jax.Device]:
    if devices is None:
        return jax.devices()
    if isinstance(devices, numbers.Integral) and not isinstance(devices, bool):
        return _first_of_each_host(int(devices))
    chosen = []
    if isinstance(devices, Iterable):
        chosen = list(devices)
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise ValueError(f"devices must be a count, or some of jax.devices(), not {devices!r}.")
    return chosen


def _first_of_each_host(count: int) -> list[jax.Device]:
    by_host = [jax.local_devices(rank) for rank in range(jax.process_count())]
    most = min(len(of_host) for of_host in by_host)
    if not 1 <= count <= most:
        message = f"devices must be from 1 to the {most} that JAX sees on each host, not {count}."
        if jax.devices()[0].platform == "cpu":
            message += " On a CPU, set JAX_NUM_CPU_DEVICES."
        raise ValueError(message)
    chosen = []
    for of_host in by_host:
        chosen += of_host[:count]
    return chosen
