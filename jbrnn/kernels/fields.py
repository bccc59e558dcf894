"""What a fit does with each field of a kernel.

A fit moves a learned value v through a parameter that has no bounds:

    log(v)     if v is positive, and
    asinh(v)   if it is signed. That is v itself near 0, and grows as the logarithm far from it.
"""

import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks
from jbrnn.runtime import device

HELD = {"learned": False}  # The metadata of a field that is traced, and that a fit leaves alone.


def field(
    default: Any = ...,
    *,
    positive: bool = True,
    learned: bool = True,
    prior_sd: float | None = None,
) -> Any:
    """Declares a field of a kernel, which may hold any pytree of numbers and arrays.

    Args:
        default: The value of a kernel that is given none. Without it, the field must be given.
        positive: Whether a learned field stays above 0. Otherwise it may have any sign.
        learned: With False, a fit holds the field. It may then have any sign, and integers stay
            integers.
        prior_sd: The standard deviation of a normal prior on each number: about 0 for a signed
            field, and for a positive one on its logarithm, about where it starts.

    Returns:
        A field for a subclass of `Kernel`.

    >>> from jbrnn import kernels
    >>> class Projection(kernels.Kernel):
    ...     w: Array = field(positive=False, prior_sd=1.0)
    ...     def evaluate(self, a, b):
    ...         return jnp.exp(-(((a - b) @ self.w) ** 2))
    >>> Projection(jnp.array([1.0, -1]))([[0.0, 0]], [[2.0, 2]]).tolist()
    [[1.0]]
    """
    checks.switch("positive", positive)
    checks.switch("learned", learned)
    if prior_sd is not None:
        check_prior_sd(prior_sd)
        if not learned:
            raise ValueError("A field with learned=False has no prior. Leave out prior_sd.")
    metadata = {"static": False, "positive": positive, "learned": learned, "prior_sd": prior_sd}
    if default is ...:
        return dataclasses.field(metadata=metadata)
    # A dataclass takes no array or dict as a plain default.
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


def check_prior_sd(prior_sd: Any) -> None:
    """Refuses anything but a positive number that can be compiled in."""
    if not isinstance(prior_sd, numbers.Real):
        raise ValueError(f"prior_sd must be one plain number, not {prior_sd!r}.")
    checks.within("prior_sd", prior_sd, 0, ends=False)


class Declaration(NamedTuple):
    """What a kernel says of one of its fields.

    Attributes:
        name: What a message calls it.
        is_data: Whether no kernel of this class learns it, so that it may hold anything finite.
        in_bulk: Whether it is among the numbers that are too many for a derivative of K each.
    """

    name: str
    is_positive: bool = True
    is_learned: bool = True
    is_data: bool = False
    prior_sd: float | None = None
    in_bulk: bool = False

    @classmethod
    def of(cls, owner: str, declared: dataclasses.Field[Any]) -> "Declaration":
        is_learned = declared.metadata.get("learned", True)
        return cls(
            name=f"{owner}'s {declared.name}",
            is_positive=declared.metadata.get("positive", True),
            is_learned=is_learned,
            is_data=not is_learned,
            prior_sd=declared.metadata.get("prior_sd"),
        )

    def within(self, outer: "Declaration") -> "Declaration":
        """Returns the declaration in a kernel that is itself part of another's field."""
        return self._replace(
            is_learned=self.is_learned and outer.is_learned,
            in_bulk=self.in_bulk or outer.in_bulk,
            prior_sd=self.prior_sd or outer.prior_sd,
        )

    def parameter(self, value: Array) -> Array:
        if self.is_positive:
            return jnp.log(value)
        return jnp.arcsinh(value)

    def value(self, parameter: Array) -> Array:
        if self.is_positive:
            return jnp.exp(parameter)
        return jnp.sinh(parameter)

    def check(self, leaf: Any) -> None:
        """Refuses a leaf that is not of real numbers, or whose values are known to be wrong."""
        if not isinstance(leaf, numbers.Real | np.ndarray | np.generic | Array):
            raise ValueError(
                f"{self.name} holds {leaf!r}, which is no number or array. A field that is "
                "compiled in needs the type int, bool, str or Callable."
            )
        values = checks.as_numbers(self.name, leaf)
        if not device.is_at_hand(values) or (self.is_data and isinstance(values, Array)):
            return
        values = jax.device_get(values)
        if self.is_data:
            if np.isnan(values).any():
                raise ValueError(f"{self.name} holds NaN.")
        elif not np.isfinite(values).all():
            raise ValueError(f"{self.name} must be finite, and holds NaN or infinity.")
        elif self.is_positive and (values <= 0).any():
            raise ValueError(
                f"{self.name} must be positive, and holds {values.min():g}. If the field is "
                "yours and may have any sign, declare it as kernels.field(positive=False)."
            )

    def placed(self, leaf: Any, dtype: np.dtype) -> Array:
        """Returns a leaf on the device. Only an array of data keeps its integers."""
        values = checks.as_numbers(self.name, leaf)
        if self._keeps_type(leaf):
            return jax.device_put(values)
        return checks.place(values, dtype)

    def cast(self, leaf: Array, dtype: np.dtype) -> Array:
        """Returns a placed leaf in the fit's dtype."""
        if self._keeps_type(leaf):
            return leaf
        return leaf.astype(dtype)

    def _keeps_type(self, leaf: Any) -> bool:
        if not self.is_data or not isinstance(leaf, np.ndarray | Array):
            return False
        is_number = isinstance(leaf, Array) and leaf.weak_type  # As a Python number is under jit.
        return not is_number and not jnp.issubdtype(leaf.dtype, jnp.floating)


class Leaf(NamedTuple):
    """An array in a kernel's fields."""

    value: Any
    declaration: Declaration
