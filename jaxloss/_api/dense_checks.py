"""Checks the arguments of a dense loss."""

import math
from typing import Any, get_args

import jax
import numpy as np

from jaxloss import _checks as checks
from jaxloss._api import label_checks
from jaxloss._api.label_checks import EveryRow, Masks
from jaxloss._checks import ArrayInput, Scalar
from jaxloss._math.formula import Formula
from jaxloss._math.numerics import compute_type
from jaxloss._math.options import Inputs, Options
from jaxloss._math.reduction import divides_by_weights
from jaxloss._math.stats import Form, Kind, Want, is_steep
from jaxloss._sharding.axes import (
    AxisName,
    bound_axes,
    bound_size,
    check_disjoint,
    check_split,
    without_reductions,
)
from jaxloss.typing import Implementation, PortableImplementation

_BY_CLASS = {
    "weights": "; for a weight on each class, use class_weights=",
    "mask": "; to leave out classes, the losses on logits take class_mask=",
}


def prepare(
    kind: Kind,
    values: ArrayInput,
    labels: ArrayInput,
    *,
    axis: int,
    reduction: str,
    ignore_index: int | None = None,
    mask: ArrayInput | None = None,
    class_mask: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    class_weights: ArrayInput | None = None,
    label_smoothing: Scalar = 0.0,
    normalizer: Scalar | None = None,
    return_metrics: bool = False,
    return_entropy: bool = False,
    return_softmax: bool = False,
    softcap: float | None = None,
    temperature: Scalar | None = None,
    z_loss: Scalar = 0.0,
    num_classes: int | None = None,
    vocab_axis_name: AxisName = None,
    batch_axis_name: AxisName = None,
    implementation: str | None = None,
    indices_only: bool = False,
    formula: Formula | None = None,
    constants: Any = None,
    beta: Scalar | None = None,
    head: tuple[Any, int] | None = None,
    wants: Want = Want(0),  # noqa: B008
) -> Inputs:
    """With `head`, a weight and its number of classes, `values` are the hidden states.

    Such a call need have no `labels`, and `wants` holds what it needs in their place.
    """
    normalizer = checks.normalizer_for(reduction, normalizer)
    names = get_args(Implementation if kind == "logits" else PortableImplementation)
    checks.one_of("implementation", implementation, (None, *names))
    softcap = check_softcap("softcap", softcap)
    smoothing = checks.scalar("label_smoothing", label_smoothing, off=0)
    temperature = checks.scalar("temperature", temperature, off=1)
    z_factor = checks.scalar("z_loss", z_loss, off=0)
    vocab_axes = bound_axes("vocab_axis_name", vocab_axis_name)
    batch_axes = bound_axes("batch_axis_name", batch_axis_name)
    check_disjoint(vocab_axes, batch_axes)

    values = checks.float_array(kind, values)
    axis = checks.static_int("axis", axis)
    if not -values.ndim <= axis < values.ndim:
        raise ValueError(f"axis={axis} is out of range for {kind} {values.shape}")
    axis %= values.ndim
    batch = values.shape[:axis] + values.shape[axis + 1 :]
    holder, width = head or (values, values.shape[axis])
    shape = (*batch[:axis], width, *batch[axis:])
    total = width * bound_size(vocab_axes)
    checks.check_size("classes", total)
    classes = _count_classes(num_classes, total)

    if mask is not None:
        mask = check_rows("mask", checks.mask_array(mask), batch, axis)
    if class_mask is not None:
        class_mask = _check_class_mask(checks.mask_array(class_mask, "class_mask"), shape, axis)
    if weights is not None:
        weights = check_rows("weights", checks.real_array("weights", weights), batch, axis)
    if class_weights is not None:
        class_weights = checks.real_array("class_weights", class_weights)
        _check_class_weights(class_weights.shape, classes, total, width)

    if ignore_index is not None:
        ignore_index = checks.static_int("ignore_index", ignore_index)
    masks = Masks(mask, class_mask, shape, axis, classes, bool(vocab_axes))
    if every_row := isinstance(labels, EveryRow):
        labels = labels.labels
    if head is None or labels is not None:
        labels = _as_labels(labels, masks, values.dtype, indices_only or formula is not None)
        mistake = label_checks.HIDDEN_AS_LOGITS if head is None else label_checks.LOGITS_AS_HIDDEN
        labels, ignore_index = _check_labels(labels, kind, masks, ignore_index, mistake)
        if not checks.is_integer(labels):
            label_checks.check_order(values, labels, kind, axis)
    if divides_by_weights(reduction, normalizer):
        by_class = None if vocab_axes else class_weights
        label_checks.check_denominator(labels, masks, weights, by_class, ignore_index)
    check_split("vocab_axis_name", vocab_axes, "classes", holder)
    check_split("batch_axis_name", batch_axes, "rows", (values, labels, mask, weights))

    smooths, weighs = smoothing is not None, class_weights is not None
    soft = labels is not None and not checks.is_integer(labels)
    needs = {
        Want.SOFT_LABELS: soft,
        Want.CLASS_MASK: class_mask is not None,
        Want.CLASS_WEIGHTS: weighs,
        Want.SMOOTHING: smooths,
        Want.WEIGHTED_SMOOTHING: smooths and weighs,
        Want.WEIGHTED_SOFT_LABELS: soft and weighs,
        Want.ARGMAX: return_metrics,
        Want.ENTROPY: return_entropy or (formula is not None and formula.with_entropy),
        Want.SOFTMAX: return_softmax,
        Want.FORMULA: formula is not None,
    }
    wants |= Want(sum(want.value for want, needed in needs.items() if needed))
    assert formula is None or not (smooths or z_factor is not None)
    options = Options(
        label_smoothing=smoothing,
        temperature=temperature,
        z_loss=z_factor,
        normalizer=normalizer,
        shares=None if (beta := checks.scalar("beta", beta)) is None else (beta, 1 - beta),
        constants=constants,
        form=Form(kind, axis, softcap, is_steep(softcap, temperature), wants),
        classes=classes,
        ignore_index=ignore_index,
        skips_empty=soft and not every_row,
        formula=formula,
        reduction=reduction,
        vocab_axes=vocab_axes,
        batch_axes=batch_axes,
        implementation=implementation,
        shards=None,
    )
    options = jax.tree.map(checks.past_the_guard, options)
    inputs = Inputs(values, labels, mask, weights, class_weights, options, class_mask=class_mask)
    return jax.tree.map(without_reductions, inputs)


def check_softcap(name: str, value: Any) -> float | None:
    softcap = checks.scalar(name, value, off=0)
    if not isinstance(softcap, float | None):
        raise TypeError(f"{name} cannot be traced; under jit, make it a static argument")
    return softcap


def _as_labels(labels: ArrayInput, masks: Masks, input_type: Any, indices_only: bool) -> Any:
    """Class indices as integers, and one-hot or soft labels as floats."""
    shape, axis = masks.shape, masks.axis
    if isinstance(labels, list | tuple) and not labels and masks.batch == (0,):
        return np.zeros(0, np.int32)
    labels = checks.as_array("labels", labels)
    # With a single column, integers of the input's shape are class indices.
    whole_rows = labels.shape == shape and shape[axis] > 1
    if indices_only and (whole_rows or not checks.is_integer(labels)):
        raise TypeError(
            f"labels must be integer class indices of shape {masks.batch}, got {labels.dtype} "
            f"{labels.shape}; cast indices to an integer type, or take the argmax of one-hot "
            "labels. For binary or multi-label targets, use a sigmoid loss of optax"
        )
    if whole_rows and (checks.is_integer(labels) or labels.dtype == bool):
        label_checks.check_counts(labels, masks)
        return label_checks.counts_as_floats(labels, compute_type(input_type))
    return labels


def _check_labels(
    labels: Any, kind: Kind, masks: Masks, ignore_index: int | None, mistake: str
) -> tuple[Any, int | None]:
    shape, axis, classes = masks.shape, masks.axis, masks.classes
    label_checks.check_label_shape(labels, kind, shape, axis)
    if checks.is_integer(labels):
        if classes == 0:
            raise ValueError(f"{kind} {shape} have no classes on axis={axis} to index")
        label_checks.check_indices(labels, masks, ignore_index, mistake)
        return label_checks.narrow(labels, ignore_index, classes)
    if ignore_index is not None and 0 <= ignore_index < classes:
        raise ValueError(
            f"ignore_index={ignore_index} cannot apply to soft labels; "
            "pass the rows to keep as mask="
        )
    if ignore_index not in (None, -100):
        checks.warn(
            f"ignore_index={ignore_index} has no effect on one-hot or soft labels; "
            "pass the rows to keep as mask="
        )
    if kind == "logits" and classes == 1:
        checks.warn(
            f"the softmax of {kind} {shape} over a single class is always 1, so nothing is learnt; "
            "for one logit in each row, use the sigmoid loss, optax.sigmoid_binary_cross_entropy"
        )
    return labels, ignore_index


def _count_classes(num_classes: int | None, total: int) -> int:
    if num_classes is None:
        return total
    classes = checks.static_int("num_classes", num_classes)
    if not 1 <= classes <= total:
        raise ValueError(
            f"num_classes must lie between 1 and the {total} columns of the class axis, "
            f"got {classes}"
        )
    return classes


def check_rows(name: str, array: Any, batch: tuple[int, ...], axis: int) -> Any:
    """A per-row array without the class axis, which it may have at size 1 as labels may."""
    if array.ndim == len(batch) + 1 and array.shape[axis] == 1:
        array = array.squeeze(axis)
    if not checks.broadcasts_to(array.shape, batch):
        hint = _BY_CLASS.get(name, "")
        if array.shape == batch[: array.ndim]:
            hint = f"; for a value in each of the leading dimensions, pass {name}[..., None]{hint}"
        raise ValueError(
            f"{name} {array.shape} must broadcast to the batch shape {batch}, "
            f"which is the input's shape without the class axis{hint}"
        )
    _warn_if_ambiguous(name, array.shape, batch)
    return array


def _warn_if_ambiguous(name: str, shape: tuple[int, ...], batch: tuple[int, ...]) -> None:
    """A value for each sequence, given as `[B]`, would go to the positions of a square batch."""
    if len(shape) < len(batch) and math.prod(shape) != 1 and shape == batch[: len(shape)]:
        checks.warn(
            f"{name} has {shape} for its rows, which is broadcast along the last dimensions of the "
            f"batch {batch}, but fits its first ones too. Say which you mean: x[None] has a value "
            "for each position, and x[:, None] one for each sequence"
        )


def _check_class_mask(class_mask: Any, shape: tuple[int, ...], axis: int) -> Any:
    """The class mask with the rank of the logits, whose `shape` is that of this shard."""
    by_class = (shape[axis], *[1] * (len(shape) - 1 - axis))
    if not checks.broadcasts_to(class_mask.shape, shape):
        raise ValueError(
            f"class_mask {class_mask.shape} must broadcast to logits {shape}, whose classes lie on "
            f"axis={axis}; one mask for all rows has shape {by_class}, and mask= ignores whole rows"
        )
    if class_mask.shape == (shape[axis],) != by_class and shape[axis] > 1:
        raise ValueError(
            f"class_mask {class_mask.shape} has an entry for each class on axis={axis} of logits "
            f"{shape}, but would broadcast along the last axis; give it shape {by_class} to mask "
            "classes, or use mask= to ignore rows"
        )
    if axis == len(shape) - 1:
        _warn_if_ambiguous("class_mask", class_mask.shape[:-1], shape[:-1])
    return class_mask.reshape((1,) * (len(shape) - class_mask.ndim) + class_mask.shape)


def _check_class_weights(shape: tuple[int, ...], classes: int, total: int, width: int) -> None:
    if shape not in ((classes,), (total,), (width,)):
        raise ValueError(
            f"class_weights must have shape ({classes},), one for each class, got {shape}; "
            "for a weight on each row, use weights="
        )
    if shape == (classes,) == (width,) != (total,):
        raise ValueError(
            f"class_weights {shape} could be those of one shard or of all {classes} real "
            f"classes; pad them to ({total},) and pass them whole"
        )
