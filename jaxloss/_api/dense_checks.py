"""Checks the arguments of a dense loss."""

from typing import Any

import numpy as np

from jaxloss import _checks as checks
from jaxloss._api import label_checks, option_checks
from jaxloss._api.label_checks import EveryRow, Masks
from jaxloss._checks import ArrayInput
from jaxloss._math.numerics import compute_type
from jaxloss._math.options import Inputs
from jaxloss._math.stats import Kind, Want


def prepare(
    kind: Kind,
    values: ArrayInput,
    labels: ArrayInput,
    *,
    axis: int,
    class_mask: ArrayInput | None = None,
    indices_only: bool = False,
    **keywords: Any,
) -> Inputs:
    """The `keywords` are those of `check_arguments`."""
    values, axis = checks.float_array(kind, values), checks.static_int("axis", axis)
    if not -values.ndim <= axis < values.ndim:
        raise ValueError(f"axis={axis} is out of range for {kind} {values.shape}")
    axis, shape = axis % values.ndim, values.shape
    inputs = option_checks.check_arguments(kind, values, axis, shape[axis], **keywords)
    if class_mask is not None:
        class_mask = _check_class_mask(checks.mask_array(class_mask, "class_mask"), shape, axis)
        inputs = inputs._replace(
            class_mask=class_mask, options=inputs.options.wanting(Want.CLASS_MASK)
        )
    masks, options = option_checks.masks_of(inputs, shape), inputs.options

    if every_row := isinstance(labels, EveryRow):
        labels = labels.labels
    labels = _as_labels(labels, masks, values.dtype, indices_only or options.formula is not None)
    label_checks.check_label_shape(labels, kind, shape, axis)
    if checks.is_integer(labels):
        if options.classes == 0:
            raise ValueError(f"{kind} {shape} have no classes on axis={axis} to index")
        inputs = option_checks.with_indices(inputs, labels, masks, label_checks.HIDDEN_AS_LOGITS)
    else:
        _check_soft_labels(kind, masks, options.ignore_index)
        label_checks.check_order(values, labels, kind, axis)
        weighted = Want(0) if inputs.class_weights is None else Want.WEIGHTED_SOFT_LABELS
        options = options.wanting(Want.SOFT_LABELS | weighted).replace(skips_empty=not every_row)
        inputs = inputs._replace(labels=labels, options=options)
    return option_checks.completed(inputs, masks, values)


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


def _check_soft_labels(kind: Kind, masks: Masks, ignore_index: int | None) -> None:
    shape, classes = masks.shape, masks.classes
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
        option_checks.warn_if_ambiguous("class_mask", class_mask.shape[:-1], shape[:-1])
    return class_mask.reshape((1,) * (len(shape) - class_mask.ndim) + class_mask.shape)
