"""The devices that share a fit, and how their hosts come to agree."""

import collections.abc
import dataclasses
import functools
import json
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

P = ParamSpec("P")
T = TypeVar("T")

Devices: TypeAlias = int | Sequence[jax.Device] | None

AXIS = "jbrnn"


@dataclasses.dataclass(frozen=True)
class Processes:
    devices: tuple[jax.Device, ...]  # Host by host.

    @classmethod
    def of(cls, devices: Devices) -> "Processes":
        """Checks the `devices` argument."""
        present = jax.devices()
        if isinstance(devices, numbers.Integral) and not isinstance(devices, bool):
            hosts = [jax.local_devices(rank) for rank in range(jax.process_count())]
            if not 1 <= int(devices) <= (most := min(map(len, hosts))):
                cpu = " On a CPU, set JAX_NUM_CPU_DEVICES." * (present[0].platform == "cpu")
                raise ValueError(
                    f"devices must be from 1 to the {most} that JAX sees on each host, not "
                    f"{devices}.{cpu}"
                )
            devices = [each for own in hosts for each in own[: int(devices)]]
        chosen = present if devices is None else devices
        listed = list(chosen) if isinstance(chosen, collections.abc.Iterable) else []
        if not listed or not all(isinstance(each, jax.Device) for each in listed):
            raise ValueError(f"devices must be a count, or some of jax.devices(), not {devices!r}.")
        if len(set(listed)) < len(listed):
            raise ValueError("devices names a device twice.")
        ranks = {each.process_index for each in listed}
        if ranks != {jax.process_index()} and len(ranks) != jax.process_count():
            raise ValueError(
                "devices must be this process's own, or include some of every process."
            )
        return cls(tuple(sorted(listed, key=lambda each: each.process_index)))

    @property
    def local(self) -> list[jax.Device]:
        return [each for each in self.devices if each.process_index == jax.process_index()]

    @property
    def alone(self) -> bool:
        """Whether this host is the only one."""
        return len(self.local) == len(self.devices)

    @property
    def rank(self) -> int:
        """This host's place among them."""
        return 0 if self.alone else jax.process_index()

    def ask(self, question: Callable[[], T]) -> list[T]:
        """Every host's answer, as JSON carries it. If one fails all do, so none is left waiting."""
        if self.alone:
            return [question()]
        try:
            own = {"answer": question()}
        except Exception as error:
            self._exchange({"error": f"{type(error).__name__}: {error}"})
            raise
        replies = self._exchange(own)
        for rank, reply in enumerate(replies):
            if "error" in reply:
                raise RuntimeError(f"Process {rank} stopped the fit with {reply['error']}")
        return [reply["answer"] for reply in replies]

    def attempt(self, work: Callable[[], T]) -> T:
        """This host's result, once the work has succeeded on all."""
        results: list[T] = []
        self.ask(lambda: results.append(work()))
        return results[0]

    def anywhere(self, question: Callable[[], list[bool]]) -> list[bool]:
        return [any(answers) for answers in zip(*self.ask(question), strict=True)]

    def require_same(self, describe: Callable[[], dict[str, Any]]) -> None:
        """Hosts that ran different programs would wait for each other for ever."""
        first, *others = [{}] if self.alone else self.ask(describe)
        if differing := [name for name in first if any(o[name] != first[name] for o in others)]:
            raise ValueError(f"Every process must pass the same {' and '.join(differing)}.")

    def stacked(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Every host's arrays, along a new first axis."""
        return (
            [a[None] for a in arrays] if self.alone else multihost_utils.process_allgather(arrays)
        )

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        text = json.dumps(message).encode()
        longest = int(self.stacked([np.array(len(text), np.int32)])[0].max())
        size = max(1024, 2 ** longest.bit_length())  # Each size is compiled.
        (texts,) = self.stacked([np.frombuffer(text.ljust(size), np.uint8)])
        return [json.loads(each.tobytes()) for each in texts]


def explaining_lost_processes(function: Callable[P, T]) -> Callable[P, T]:
    """Says in plain words what a failed exchange between processes means."""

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
