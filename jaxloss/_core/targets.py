"""Labels, masks and row weights: which rows count, and which are invalid."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._core import checks
from jaxloss._core.block import keep
from jaxloss._core.faults import reported
from jaxloss._core.layout import follow
from jaxloss._core.numerics import poison
from jaxloss._core.reduction import CANCELLING, cancels


class Targets(NamedTuple):
    """All of the input's rank. All but `soft` have the class axis at size 1."""

    label: Array | None  # An int32 class, 0 in ignored and invalid rows.
    soft: Array | None
    kept: Array
    invalid: Array  # Kept rows with a label out of range, or a mask that is neither 0 nor 1.
    weights: Array | None


def check_label_shape(labels: Any, name: str, shape: tuple[int, ...], axis: int) -> None:
    """Raises unless `labels` are class indices or soft labels for the input called `name`."""

    def index_shapes(axis: int) -> tuple[tuple[int, ...], ...]:
        return shape[:axis] + shape[axis + 1 :], (*shape[:axis], 1, *shape[axis + 1 :])

    integer = checks.is_integer(labels)
    if not integer and not checks.is_float(labels):
        raise TypeError(
            f"labels must be integer class indices or floating soft labels, got {labels.dtype} "
            f"{labels.shape}; cast indices to int32. Only one-hot labels, {shape}, may be boolean"
        )
    if labels.shape in (index_shapes(axis) if integer else [shape]):
        return
    problem = f"{labels.dtype} labels {labels.shape} do not fit {name} {shape} on axis={axis}"
    if not integer and labels.shape in index_shapes(axis):
        raise TypeError(f"{problem}; if they are class indices, cast them to an integer type")
    for other in range(len(shape)):
        if integer and labels.shape in index_shapes(other):
            raise ValueError(
                f"{problem}; labels {labels.shape} match {name} {shape} on axis={other}"
            )
    raise ValueError(
        f"{problem}; class indices need shape {index_shapes(axis)[0]} and soft labels {shape}, "
        "and labels never broadcast"
    )


def _ignored(labels: Any, ignore_index: int | None) -> Any:
    """Compares in the labels' own type, where JAX would wrap -100 to the uint8 156."""
    info = jnp.iinfo(labels.dtype)
    if ignore_index is None or not info.min <= ignore_index <= info.max:
        return labels != labels
    return labels == labels.dtype.type(ignore_index)


def _out_of_range(label: Any, classes: int) -> Any:
    return (label < 0) | (label >= classes)


def check_label_range(
    labels: Any, mask: Any, batch: tuple[int, ...], ignore_index: int | None, classes: int
) -> None:
    """Raises if a label that is not ignored is known to be out of range."""
    values, kept = checks.concrete(labels), True if mask is None else checks.concrete(mask)
    if values is None or kept is None:
        return
    values = values.reshape(batch)
    bad = _out_of_range(values, classes) & ~_ignored(values, ignore_index) & (kept != 0)
    if bad.any():
        position = checks.first_position(bad)
        raise ValueError(
            f"labels must lie in [0, {classes}), got {values[position]} at {position} "
            f"({bad.sum()} of {bad.size} are out of range); "
            f"to skip such rows, pass mask= or set ignore_index (now {ignore_index})"
        )


def check_counts(labels: Any, mask: Any, axis: int) -> None:
    """Raises for a negative entry in a kept row of integer labels shaped like the input."""
    values, kept = checks.concrete(labels), True if mask is None else checks.concrete(mask)
    if values is None or kept is None:
        return
    if (bad := np.asarray((values < 0).any(axis) & (kept != 0))).any():
        raise ValueError(
            f"integer labels shaped like the input, {values.shape}, are one-hot labels or counts, "
            f"but row {checks.first_position(bad)} has a negative entry; class indices have no "
            "class axis, and rows of one-hot labels are ignored by mask="
        )


@functools.partial(jax.jit, static_argnums=1)
def counts_as_floats(labels: Array, dtype: np.dtype) -> Array:
    """Integer or boolean soft labels as floats, with NaN for a negative one."""
    return poison(floats := labels.astype(dtype), floats < 0)


def check_denominator(
    labels: Any,
    mask: Any,
    weights: Any,
    class_weights: Any,
    batch: tuple[int, ...],
    axis: int,
    classes: int,
    ignore_index: int | None,
) -> None:
    """Raises if the weights of a mean are known to cancel. `reduce_rows` checks traced ones."""
    weights = checks.concrete(weights)
    if weights is None or not (weights < 0).any():
        return
    kept = True if mask is None else checks.concrete(mask)
    values = np.zeros((), int) if labels is None else checks.concrete(labels)
    if kept is None or values is None:
        return
    indices = checks.is_integer(values)
    if indices and labels is not None:
        values = values.reshape(batch)
        kept = (kept != 0) & ~_ignored(values, ignore_index)
    kept, masses = np.broadcast_to(kept != 0, batch), [np.ones(batch)]
    if class_weights is not None and (table := checks.concrete(class_weights)) is not None:
        table = table[:classes].astype(float)
        if indices:
            masses.append(table.take(values.astype(int), mode="clip"))
        else:
            masses.append(np.moveaxis(values, axis, -1)[..., :classes].astype(float) @ table)
    weights = np.broadcast_to(weights.astype(float), batch)[kept]
    for mass in masses:
        if cancels(total := weights @ mass[kept], abs(weights) @ mass[kept]):
            raise ValueError(f"{CANCELLING} (they sum to {total:.3g})")


def narrow(labels: Any, ignore_index: int | None, classes: int) -> tuple[Any, int | None]:
    """Host labels as int32, with their new `ignore_index`. JAX would wrap wider ones."""
    if not isinstance(labels, np.ndarray):
        return labels, ignore_index
    return np.where(_ignored(labels, ignore_index), -2, checks.saturate(labels, classes)), -2


def read_mask(mask: Array) -> tuple[Array, Array | None]:
    """The mask as booleans and, if it is floating, where it is neither 0 nor 1."""
    if not jnp.issubdtype(mask.dtype, jnp.floating):
        return mask.astype(bool), None
    return mask != 0, reported((mask != 0) & (mask != 1), checks.MASK_VALUES)


def make_targets(
    labels: Array | None,
    mask: Array | None,
    weights: Array | None,
    *,
    values: Array,
    axis: int,
    classes: int,
    ignore_index: int | None,
) -> Targets:
    """The targets for `values`, laid out on the mesh as those are."""
    batch = values.shape[:axis] + values.shape[axis + 1 :]

    def per_row(x: Array) -> Array:
        x = x.squeeze(axis) if x.ndim > len(batch) else x
        return follow(jnp.expand_dims(jnp.broadcast_to(x, batch), axis), values)

    kept, bad_mask = jax.tree.map(per_row, read_mask(jnp.asarray(True) if mask is None else mask))
    labels = jnp.int32(0) if labels is None else labels
    if checks.is_integer(labels):
        labels = per_row(labels)
        kept &= ~_ignored(labels, ignore_index)
        label = checks.saturate(labels, classes)
        invalid = reported(
            kept & _out_of_range(label, classes),
            f"{{}} labels lie outside [0, {classes}) and are not ignored",
        )
        targets = Targets(keep(kept & ~invalid, label), None, kept, invalid, None)
    else:
        soft = keep(None if mask is None else kept, follow(labels, values))
        targets = Targets(None, soft, kept, jnp.zeros_like(kept), None)
    if bad_mask is not None:
        # Whatever the label: an additive attention mask is 0 on every row that has one.
        targets = targets._replace(kept=kept | bad_mask, invalid=targets.invalid | bad_mask)
    return targets._replace(weights=None if weights is None else keep(kept, per_row(weights)))
