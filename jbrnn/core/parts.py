"""The base classes of the parts that a user can replace."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np

from jbrnn.core import checks, nodes
from jbrnn.core.trees import PyTree, static


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
class Part(abc.ABC):
    """A subclass is a frozen dataclass of its annotated fields. Equal ones share a compilation."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
            name = field.name
            if name in vars(cls) and name not in cls.__annotations__:
                # A new default without an annotation, which a dataclass would ignore.
                cls.__annotations__[name] = field.type
                redeclared = dataclasses.field(
                    default=vars(cls)[name], kw_only=field.kw_only, metadata=field.metadata
                )
                setattr(cls, name, redeclared)
        dataclasses.dataclass(frozen=True)(cls)
        del cls.__setattr__, cls.__delattr__  # Or a dataclass decorator of its own would fail.

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(
            f"A {type(self).__name__} is a frozen dataclass. Declare {name} as an annotated field "
            f"and leave out __init__, or make a changed copy with replace({name}=...)."
        )

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with other values in some fields."""
        return dataclasses.replace(self, **changes)


class TracedPart(Part):
    """A part that is a pytree. Its fields are traced, except any int, bool, str or Callable."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        traced = traced_names(cls)
        fixed = [field.name for field in dataclasses.fields(cls) if field.name not in traced]
        nodes.register(cls, traced, fixed)

    def check_fields(self) -> None:
        """Refuses values out of range. __init__ cannot, as JAX also calls it with placeholders."""


def traced_names(cls: type[TracedPart]) -> list[str]:
    """Returns the names of the fields that are not compiled in."""
    return [field.name for field in dataclasses.fields(cls) if not _is_static(field)]


def require(name: str, value: Any, kind: type[Part], example: str) -> None:
    """Checks an argument that is a part."""
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, as in {example}, not {value!r}.")
    try:
        hash(jax.tree.structure(value) if isinstance(value, TracedPart) else value)
    except TypeError:
        raise ValueError(
            f"{name} is compiled in, so its fields must be hashable: numbers, text or tuples, and "
            f"not arrays or lists. It is {value!r}."
        ) from None
    if isinstance(value, TracedPart):
        value.check_fields()


def as_arrays(rules: PyTree, dtype: np.dtype) -> PyTree:
    """Returns the parts with their traced fields as arrays. Those of the host stay there."""
    fields = jax.tree.map(functools.partial(checks.as_numbers, "A part's field"), rules)
    return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else a.astype(dtype), fields)


def _is_static(field: dataclasses.Field[Any]) -> bool:
    name = getattr(field.type, "__name__", str(field.type)).partition("[")[0]
    return field.metadata.get("static", name in ("int", "bool", "str", "Callable"))
