"""Checks the arguments that losses on logits and the fused head have in common."""

import math
from typing import Any, get_args

import jax

from jaxloss import _checks as checks
from jaxloss._api import label_checks
from jaxloss._api.label_checks import Masks
from jaxloss._checks import ArrayInput, Scalar
from jaxloss._math.formula import Formula
from jaxloss._math.options import Inputs, Options
from jaxloss._math.reduction import divides_by_weights
from jaxloss._math.stats import Form, Kind, Want, may_magnify_ties
from jaxloss._sharding.axes import (
    Arrays,
    AxisName,
    bound_axes,
    bound_size,
    check_disjoint,
    check_split,
    without_reductions,
)
from jaxloss.typing import Implementation, PortableImplementation, Reduction

_BY_CLASS = {
    "weights": "; for a weight on each class, use class_weights=",
    "mask": "; to leave out classes, the losses on logits take class_mask=",
}


def check_arguments(
    kind: Kind,
    values: Any,
    axis: int,
    width: int,
    *,
    reduction: Reduction,
    ignore_index: int | None = None,
    mask: ArrayInput | None = None,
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
    implementation: Implementation | None = None,
    formula: Formula | None = None,
    constants: Arrays = None,
    beta: Scalar | None = None,
    wants: Want = Want(0),  # noqa: B008
) -> Inputs:
    """All but the labels, for rows of `width` classes. The other axes of `values` are the batch."""
    normalizer = checks.normalizer_for(reduction, normalizer)
    names = get_args(Implementation if kind == "logits" else PortableImplementation)
    checks.one_of("implementation", implementation, (None, *names))
    implementation = implementation or ("autodiff" if checks.IN_PLAIN_JAX.get() else None)
    softcap = check_softcap("softcap", softcap)
    smoothing = checks.scalar("label_smoothing", label_smoothing, off=0)
    temperature = checks.scalar("temperature", temperature, off=1)
    z_factor = checks.scalar("z_loss", z_loss, off=0)
    vocab_axes = bound_axes("vocab_axis_name", vocab_axis_name)
    batch_axes = bound_axes("batch_axis_name", batch_axis_name)
    check_disjoint(vocab_axes, batch_axes)

    batch, total = values.shape[:axis] + values.shape[axis + 1 :], width * bound_size(vocab_axes)
    checks.check_size("classes", total)
    classes = _count_classes(num_classes, total)
    if mask is not None:
        mask = check_rows("mask", checks.mask_array(mask), batch, axis)
    if weights is not None:
        weights = check_rows("weights", checks.real_array("weights", weights), batch, axis)
    if class_weights is not None:
        class_weights = checks.real_array("class_weights", class_weights)
        _check_class_weights(class_weights.shape, classes, total, width)
    if ignore_index is not None:
        ignore_index = checks.static_int("ignore_index", ignore_index)

    smooths, weighs = smoothing is not None, class_weights is not None
    needs = {
        Want.CLASS_WEIGHTS: weighs,
        Want.SMOOTHING: smooths,
        Want.WEIGHTED_SMOOTHING: smooths and weighs,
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
        form=Form(kind, axis, softcap, may_magnify_ties(softcap, temperature), wants),
        classes=classes,
        ignore_index=ignore_index,
        skips_empty=False,
        formula=formula,
        reduction=reduction,
        vocab_axes=vocab_axes,
        batch_axes=batch_axes,
        implementation=implementation,
        shards=None,
    )
    return Inputs(values, None, mask, weights, class_weights, options)


def masks_of(inputs: Inputs, shape: tuple[int, ...]) -> Masks:
    """For logits of this `shape`."""
    options = inputs.options
    axis, is_shard = options.form.axis, bool(options.vocab_axes)
    return Masks(inputs.mask, inputs.class_mask, shape, axis, options.classes, is_shard)


def with_indices(inputs: Inputs, labels: Any, masks: Masks, mistake: str) -> Inputs:
    """`inputs` with class indices. `mistake` says how the call may have too few classes."""
    options = inputs.options
    label_checks.check_indices(labels, masks, options.ignore_index, mistake)
    labels, ignore_index = label_checks.narrow(labels, options.ignore_index, options.classes)
    return inputs._replace(labels=labels, options=options.replace(ignore_index=ignore_index))


def completed(inputs: Inputs, masks: Masks, with_classes: Any) -> Inputs:
    """The checks that need the labels too. `with_classes` is an array that has the class axis."""
    options = inputs.options
    if divides_by_weights(options.reduction, options.normalizer):
        label_checks.check_denominator(inputs, masks)
    by_row = inputs.values, inputs.labels, inputs.slots, inputs.extras, inputs.mask, inputs.weights
    check_split("vocab_axis_name", options.vocab_axes, "classes", with_classes)
    check_split("batch_axis_name", options.batch_axes, "rows", by_row)
    inputs = inputs._replace(options=jax.tree.map(checks.past_the_guard, options))
    return jax.tree.map(without_reductions, inputs)


def check_softcap(name: str, value: Any) -> float | None:
    softcap = checks.scalar(name, value, off=0)
    if not isinstance(softcap, float | None):
        raise TypeError(f"{name} cannot be traced; under jit, make it a static argument")
    return softcap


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
    warn_if_ambiguous(name, array.shape, batch)
    return array


def warn_if_ambiguous(name: str, shape: tuple[int, ...], batch: tuple[int, ...]) -> None:
    """A value for each sequence, given as `[B]`, would go to the positions of a square batch."""
    if len(shape) < len(batch) and math.prod(shape) != 1 and shape == batch[: len(shape)]:
        checks.warn(
            f"{name} has {shape} for its rows, which is broadcast along the last dimensions of the "
            f"batch {batch}, but fits its first ones too. Say which you mean: x[None] has a value "
            "for each position, and x[:, None] one for each sequence"
        )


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
