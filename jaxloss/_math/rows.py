"""Labels, masks and row weights: which rows count, and which are invalid."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss import _checks as checks
from jaxloss._jax.faults import reported
from jaxloss._math.stats import keep
from jaxloss._sharding.layout import follow


class Rows(NamedTuple):
    """All that belongs to a row beside its logits. Each leaf has the rank of those, as in `stats`.

    So in the fused head every leaf is `[tokens, ...]`, and one `tree.map` cuts a chunk.
    """

    label: Array | None  # An int32 class, 0 in ignored and invalid rows.
    soft: Array | None  # Shaped like the input. Ignored rows may hold anything.
    row_mask: Array
    invalid: Array  # The row counts, and its label, its mask or its weight is a bad value.
    weights: Array | None
    arguments: tuple[Array, ...] = ()  # Those of a `Formula`. Ignored rows may hold anything.
    classes: Array | None = None  # How many classes each row has, under a class mask.
    temperature: Array | None = None  # In place of the one in `Options`.
    # Arrays with several values for each row: ids, and a teacher's log-probabilities at those.
    slots: tuple[Array, ...] = ()
    extras: tuple[Array, ...] = ()  # The arguments of a row loss, each with any number of values.
    # In a backward pass of the fused head: False where the row's gradient is known to be exactly 0.
    live: Array | None = None


def is_ignored(labels: Any, ignore_index: int | None) -> Any:
    """`labels == ignore_index`, without wrapping: JAX would match -100 with the uint8 156."""
    info = jnp.iinfo(labels.dtype)
    if ignore_index is None or not info.min <= ignore_index <= info.max:
        return labels != labels
    return labels == labels.dtype.type(ignore_index)


def is_out_of_range(label: Any, classes: int) -> Any:
    return (label < 0) | (label >= classes)


def read_mask(mask: Array) -> tuple[Array, Array | None]:
    """The mask as booleans and, if it is floating, where it is neither 0 nor 1."""
    if not jnp.issubdtype(mask.dtype, jnp.floating):
        return mask.astype(bool), None
    return mask != 0, reported((mask != 0) & (mask != 1), checks.MASK_VALUES["mask"])


def for_each_row(x: Array, values: Array, axis: int) -> Array:
    """`x`, broadcast to the rows of `values` and sharded like them, with a class axis of size 1."""
    batch = values.shape[:axis] + values.shape[axis + 1 :]
    x = x.squeeze(axis) if x.ndim > len(batch) else x
    return follow(jnp.expand_dims(jnp.broadcast_to(x, batch), axis), values)


def make_rows(
    labels: Array | None,
    mask: Array | None,
    weights: Array | None,
    *,
    values: Array,  # Only its batch axes and their layout are read.
    axis: int,
    classes: int,
    ignore_index: int | None,
    present: Array | None = None,  # False for more rows to ignore.
) -> Rows:
    """Builds the `Rows` for `values`, sharded like `values`."""
    per_row = functools.partial(for_each_row, values=values, axis=axis)
    row_mask, bad_mask = jax.tree.map(
        per_row, read_mask(jnp.asarray(True) if mask is None else mask)
    )
    row_mask = keep(present, row_mask, False)
    if labels is not None and checks.is_integer(labels):
        labels = per_row(labels)
        row_mask &= ~is_ignored(labels, ignore_index)
        label = checks.saturate(labels, classes)
        invalid = reported(
            row_mask & is_out_of_range(label, classes),
            f"{{}} labels lie outside [0, {classes}) and are not ignored",
        )
        rows = Rows(keep(row_mask & ~invalid, label), None, row_mask, invalid, None)
    else:
        soft = None if labels is None else follow(labels, values)
        rows = Rows(None, soft, row_mask, jnp.zeros_like(row_mask), None)
    if bad_mask is not None:
        # A bad mask value makes a row invalid even if its label is ignored. Otherwise an additive
        # attention mask, which is 0 on every labelled row, would silently give a loss of 0.
        rows = rows._replace(row_mask=row_mask | bad_mask, invalid=rows.invalid | bad_mask)
    return rows._replace(weights=None if weights is None else keep(row_mask, per_row(weights)))
