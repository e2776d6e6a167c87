"""Checks labels, and the weights of a mean, as far as their values are known at the call."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxloss import _checks as checks
from jaxloss._math.numerics import poison
from jaxloss._math.options import Inputs
from jaxloss._math.reduction import NEGATIVE
from jaxloss._math.rows import is_ignored, is_out_of_range
from jaxloss._math.slots import EMPTY

# The other reason why labels can exceed the classes, for a loss on logits and for the head.
HIDDEN_AS_LOGITS = "if the input holds hidden states, call linear_cross_entropy with the weight"
LOGITS_AS_HIDDEN = (
    "if hidden holds logits, the weight's features were taken for its classes, so pass the hidden "
    "states, or call cross_entropy"
)
_SAMPLED_ENTRIES = 2**16  # Of an array that is looked at only to improve a message.


@dataclasses.dataclass(frozen=True)
class EveryRow:
    """Labels from `compat`, whose originals count a row of soft labels even if it is all 0."""

    labels: Any


@dataclasses.dataclass(frozen=True)
class Masks:
    """The masks of a call on an input of this `shape`. Either may be None or traced."""

    mask: Any
    class_mask: Any
    shape: tuple[int, ...]
    axis: int
    classes: int
    is_shard: bool  # Other devices hold more classes.

    @property
    def batch(self) -> tuple[int, ...]:
        return self.shape[: self.axis] + self.shape[self.axis + 1 :]

    @functools.cached_property
    def known_classes(self) -> np.ndarray | None:
        """The class mask without padding and with the classes last, or None if it is not known."""
        if self.class_mask is None or self.is_shard:
            return None
        if (known := checks.concrete(self.class_mask)) is None:
            return None
        known = np.moveaxis(known.astype(bool), self.axis, -1)[..., : self.classes]
        return np.broadcast_to(known, (*known.shape[:-1], self.classes))

    def kept_rows(self) -> np.ndarray | None:
        """Which rows the masks keep, or None if that is not known."""
        kept = np.True_ if self.mask is None else checks.concrete(self.mask)
        if kept is None or self.class_mask is None:
            return None if kept is None else np.asarray(kept != 0)
        return None if self.known_classes is None else (kept != 0) & self.known_classes.any(-1)

    def without_absent(self, soft: np.ndarray) -> np.ndarray:
        """Soft labels with the classes last, and with 0 for those that a row does not have."""
        soft = np.moveaxis(soft, self.axis, -1)[..., : self.classes]
        return soft if self.known_classes is None else np.where(self.known_classes, soft, 0)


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
        + shift_hint(labels.shape, index_shapes(axis)[0] if integer else shape)
    )


def shift_hint(given: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    """More for a message about labels whose shape is off by one position."""
    gaps = [abs(a - b) for a, b in zip(given, wanted, strict=False) if a != b]
    if len(given) != len(wanted) or gaps != [1]:
        return ""
    return (
        "; jaxloss does not shift, so for next-token prediction pass tokens[:, 1:] with the "
        "model's outputs for tokens[:, :-1]"
    )


def check_order(values: Any, labels: Any, name: str, axis: int) -> None:
    """Raises if the input and the soft labels are known to look like each other."""

    def first_rows(array: Any) -> np.ndarray | None:
        if isinstance(array, jax.core.Tracer) or not array.size:
            return None
        array = array.addressable_data(0) if isinstance(array, Array) else array
        if array.size > _SAMPLED_ENTRIES and array.ndim > 1:
            with jax.core.eval_context():
                array = array[(slice(None),) * (axis == 0) + (slice(2),)]
        return np.moveaxis(jax.device_get(array), axis, -1).astype(np.float32)

    if (given := first_rows(values)) is None or (wanted := first_rows(labels)) is None:
        return
    with np.errstate(invalid="ignore", over="ignore"):
        totals = given.sum(-1)
    if not ((given >= 0).all() and (given != given[..., :1]).any()):
        return
    advice = f"the order is ({name}, labels), the reverse of Keras's"
    if name != "probs" and (wanted < 0).any() and (abs(totals - 1) * totals < 0.01).all():
        raise ValueError(f"{name} hold distributions, and labels negative numbers; {advice}")
    one_hot = np.isin(given, (0, 1)).all() and (totals <= 1).all()
    if one_hot and (wanted > 0).all() and (name == "probs" or (wanted > 1).any()):
        checks.warn(f"{name} are one-hot and the labels are not; {advice}")


def check_label_range(
    labels: Any,
    mask: Any,
    batch: tuple[int, ...],
    ignore_index: int | None,
    classes: int,
    mistake: str,
    name: str = "labels",
) -> None:
    """Raises if a label that is not ignored is known to be out of range.

    `mistake` says how the call may have come by too few classes.
    """
    values, kept = checks.concrete(labels), True if mask is None else checks.concrete(mask)
    if values is None or kept is None:
        return
    values = values.reshape(batch)
    bad = is_out_of_range(values, classes) & ~is_ignored(values, ignore_index) & (kept != 0)
    if bad.any():
        position = checks.first_position(bad)
        raise ValueError(
            f"{name} must lie in [0, {classes}), got {values[position]} at {position} "
            f"({bad.sum()} of {bad.size} are out of range); "
            f"to skip such rows, pass mask= or set ignore_index (now {ignore_index})"
            + f"; {mistake}"
            * bool((values[bad] >= classes).any())
        )


def check_indices(labels: Any, masks: Masks, ignore_index: int | None, mistake: str) -> None:
    """Raises if a label that is not ignored is known not to be one of its row's classes."""
    if (values := checks.concrete(labels)) is None or (kept := masks.kept_rows()) is None:
        return
    check_label_range(values, kept, masks.batch, ignore_index, masks.classes, mistake)
    if masks.known_classes is None:
        return
    values = values.reshape(masks.batch)
    kept = kept & ~is_ignored(values, ignore_index)
    column = np.where(kept, values, 0).astype(int)[..., None]
    bad = kept & ~np.take_along_axis(masks.known_classes, column, -1)[..., 0]
    if bad.any():
        position = checks.first_position(bad)
        raise ValueError(
            f"labels must be classes that class_mask keeps, got {values[position]} at {position} "
            f"({bad.sum()} of {bad.size} are left out); class_mask is True for the classes that a "
            "row has, and mask= ignores whole rows"
        )


def known_rows(inputs: Inputs, masks: Masks) -> np.ndarray | None:
    """Which rows count, or None if that depends on traced values or on other devices."""
    kept, given = masks.kept_rows(), inputs.slots[0] if inputs.slots else inputs.labels
    if kept is None or given is None:
        return None if kept is None else np.broadcast_to(kept, masks.batch)
    if (values := checks.concrete(given)) is None:
        return None
    if inputs.slots:
        return kept & (values != EMPTY).any(-1)
    if checks.is_integer(values):
        return kept & ~is_ignored(values.reshape(masks.batch), inputs.options.ignore_index)
    return None if masks.is_shard else kept & (masks.without_absent(values) != 0).any(-1)


def check_counts(labels: Any, masks: Masks) -> None:
    """Raises for a negative entry in a kept row of integer labels shaped like the input."""
    if (values := checks.concrete(labels)) is None or (kept := masks.kept_rows()) is None:
        return
    if (bad := np.asarray((masks.without_absent(values) < 0).any(-1) & kept)).any():
        raise ValueError(
            f"integer labels shaped like the input, {values.shape}, are one-hot labels or counts, "
            f"but row {checks.first_position(bad)} has a negative entry; class indices have no "
            "class axis, and rows of one-hot labels are ignored by mask="
        )


@functools.partial(jax.jit, static_argnums=1)
def counts_as_floats(labels: Array, dtype: np.dtype) -> Array:
    """Integer or boolean soft labels as floats, with NaN for a negative one."""
    return poison(floats := labels.astype(dtype), floats < 0)


def check_denominator(inputs: Inputs, masks: Masks) -> None:
    """Raises if a mean is known to divide by a negative weight. `canonicalise` checks the rest."""
    table, weights = (
        None if x is None else checks.concrete(x) for x in (inputs.class_weights, inputs.weights)
    )
    if table is not None and not masks.is_shard:
        check_not_negative("class_weights", table[: masks.classes], np.True_)
    if (
        weights is not None
        and (weights < 0).any()
        and (kept := known_rows(inputs, masks)) is not None
    ):
        check_not_negative("weights", np.broadcast_to(weights, masks.batch), kept)


def check_not_negative(name: str, weights: np.ndarray, kept: Any) -> None:
    if (bad := np.asarray((weights < 0) & kept)).any():
        position = checks.first_position(bad)
        raise ValueError(f"{NEGATIVE.format(name)} (got {weights[position]} at {position})")


def narrow(labels: Any, ignore_index: int | None, classes: int) -> tuple[Any, int | None]:
    """Host labels as int32, with their new `ignore_index`. JAX would wrap wider ones."""
    if not isinstance(labels, np.ndarray):
        return labels, ignore_index
    return as_int32(np, labels, ignore_index, classes), EMPTY


def as_int32(xp: Any, ids: Any, ignore_index: int | None, classes: int) -> Any:
    """Class ids of any width, with `EMPTY` for `ignore_index`. `xp` is NumPy or `jax.numpy`."""
    return xp.where(is_ignored(ids, ignore_index), np.int32(EMPTY), checks.saturate(ids, classes))
