"""A model with room for more rows, whose shapes `condition` leaves as they are.

Whatever grows with the rows gets empty ones in front. New rows are appended as usual, and as many
empty ones are then dropped. So no position depends on the data.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core.status import Status
from jbrnn.posterior.model import Model
from jbrnn.runtime import device

_REMEDY = "Pass a larger capacity to condition."


def grows(model: Model) -> bool:
    """Returns whether more rows make any of a model's arrays larger."""
    keeps_rows = model.latent is not None and model.latent.keeps_rows
    of_ridge = model.ridge is not None and model.ridge.covariance.grows_with_rows
    return keeps_rows or of_ridge or model.covariance.grows_with_rows


def require_room(model: Model, capacity: int | None, n: int) -> None:
    """Refuses n rows for a model that is to have this capacity, if they are known not to fit."""
    if capacity is None:
        return
    old = model.capacity or 0
    if capacity < old:
        raise ValueError(f"This model has a capacity of {old:,} rows, which cannot be lowered.")
    room = capacity
    if model.room is not None and device.is_at_hand(model.room):
        room += int(jax.device_get(model.room).min()) - old
    if grows(model) and n > room:
        raise ValueError(f"The model has room for {room:,} more rows, not for {n:,}. {_REMEDY}")


def enlarged(member: Model, capacity: int) -> Model:
    """Returns one member with this capacity, and with the structure that more rows give it."""
    count = capacity - (member.capacity or 0)
    room = None
    if grows(member):
        room = jnp.zeros_like(member.status) if member.room is None else member.room
    ridge = member.ridge
    if ridge is not None:
        ridge = dataclasses.replace(ridge, shift=_or_zeros(ridge.shift, ridge.occam))
    shift = _or_zeros(member.shift, member.occam)
    member = dataclasses.replace(member, shift=shift, ridge=ridge, room=room, capacity=capacity)
    return _with_empty_rows(member, count)


def after_rows(member: Model, n: int) -> Model:
    """Returns one member that has gained n rows in its former shapes, or NaN if it lacked room."""
    if member.room is None:
        return member
    member = _with_empty_rows(member, -n)
    assert member.room is not None
    is_over = member.room < 0
    ridge = member.ridge
    if ridge is not None:
        ridge = dataclasses.replace(ridge, shift=_nan_if(is_over, ridge.shift))
    status = jnp.where(is_over, jnp.int32(Status.OVER_CAPACITY), member.status)
    shift = _nan_if(is_over, member.shift)
    return dataclasses.replace(member, status=status, shift=shift, ridge=ridge)


def _with_empty_rows(member: Model, count: int) -> Model:
    if member.room is None:
        return member
    of_jacobian = count * member.outputs
    ridge = member.ridge
    if ridge is not None:
        covariance = ridge.covariance.with_empty_rows(of_jacobian, ridge.occam)
        ridge = dataclasses.replace(ridge, covariance=covariance)
    return dataclasses.replace(
        member,
        covariance=member.covariance.with_empty_rows(of_jacobian, member.occam),
        latent=member.latent and member.latent.with_empty_centers(count),
        ridge=ridge,
        room=member.room + count,
    )


def _or_zeros(shift: Array | None, like: Array) -> Array:
    if shift is None:
        return jnp.zeros_like(like)
    return shift


def _nan_if(condition: Array, shift: Array | None) -> Array:
    assert shift is not None
    return jnp.where(condition, jnp.nan, shift)
