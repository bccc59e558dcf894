"""Binary exponents, from a float's bits. `jnp.frexp` and `jnp.ldexp` are ten times the program."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def of(values: Array) -> Array:
    """Returns the least e with value < 2^e, for values that are not negative."""
    info = jnp.finfo(values.dtype)
    return (lax.bitcast_convert_type(values, f"int{info.bits}") >> info.nmant) + info.minexp


def power(exponents: Array, dtype: DTypeLike) -> Array:
    """Returns 2^e, where that is a normal number."""
    info = jnp.finfo(dtype)
    return lax.bitcast_convert_type((exponents + (1 - info.minexp)) << info.nmant, dtype)
