"""The steps before and after the row statistics, shared by the dense losses and the fused head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._checks import SCALAR_RANGES
from jaxloss._jax.faults import reported
from jaxloss._math import stats
from jaxloss._math.merge import merge
from jaxloss._math.numerics import compute_type, poison
from jaxloss._math.objectives import Objective, objective, with_formula
from jaxloss._math.options import Inputs, Plan, Scalars
from jaxloss._math.reduction import Rows
from jaxloss._math.stats import Block, Form, Frame, Sums, keep
from jaxloss._math.targets import Targets, make_targets
from jaxloss._sharding.axes import bound_size, shard_start
from jaxloss._sharding.layout import follow, mesh_of, place, whole


class Canonical(NamedTuple):
    """A call's inputs, with labels and masks as `Targets` and options in the compute type."""

    values: Array
    targets: Targets
    class_weights: Array | None
    scalars: Scalars


class Columns(NamedTuple):
    """A description of a block's columns, shaped to broadcast against its logits."""

    first: Array  # The class in its first column.
    class_mask: Array | None
    class_weights: Array | None


def canonicalise(inputs: Inputs, plan: Plan) -> Canonical:
    values, dtype = inputs.values, compute_type(inputs.values.dtype)
    weights, class_weights, scalars = jax.tree.map(
        lambda x: jnp.asarray(x, dtype), (inputs.weights, inputs.class_weights, inputs.scalars)
    )
    targets = make_targets(
        inputs.labels,
        inputs.mask,
        weights,
        values=values,
        axis=plan.axis,
        classes=plan.classes,
        ignore_index=plan.ignore_index,
    )
    checked = {}
    for name, value in scalars._asdict().items():
        if value is not None:
            wanted, allowed = SCALAR_RANGES[name]
            value = place(value, (), mesh_of(value))  # Drops any `reduced` Explicit axes.
            checked[name] = poison(value, reported(~allowed(value), f"{name} must be {wanted}"))
    return Canonical(values, targets, class_weights, scalars._replace(**checked))


def describe_columns(column: Array, axis: int, class_weights: Array | None, plan: Plan) -> Columns:
    """Describes this shard's columns. `column` counts 0, 1, 2, ... along `axis`."""
    width = column.shape[axis]
    first = shard_start(width, plan.vocab_axes)
    padded = plan.classes != width * bound_size(plan.vocab_axes)
    class_mask = column + first < plan.classes if padded else None
    if class_weights is not None:
        if class_weights.shape == (width,):
            others = (*range(axis), *range(axis + 1, column.ndim))
            class_weights = jnp.expand_dims(class_weights, others)
        else:
            class_weights = stats.look_up(whole(class_weights, mesh_of(column)), column + first)
        class_weights = keep(class_mask, follow(class_weights, column))
    return Columns(first, class_mask, class_weights)


def scale_of(scalars: Scalars, plan: Plan, dtype: Any) -> Array | None:
    """The scale, `softcap / temperature`, or None if the call has neither."""
    if plan.softcap is None and scalars.temperature is None:
        return None
    scale = jnp.asarray(plan.softcap or 1, compute_type(dtype))
    return scale if scalars.temperature is None else scale / scalars.temperature


def merge_rows(
    frame: Frame,
    sums: Sums,
    first: Array | int,
    scalars: Scalars,
    plan: Plan,
    stacked: bool = False,
) -> tuple[Frame, Sums]:
    """The statistics of whole rows, from those of the class shards. See `merge`."""
    scale = scale_of(scalars, plan, frame.shift.dtype)
    return merge(frame, sums, scale, first, plan.vocab_axes, steep=plan.steep, stacked=stacked)


def make_block(
    values: Array, targets: Targets, columns: Columns, scalars: Scalars, plan: Plan
) -> Block:
    label = None if targets.label is None else targets.label - columns.first
    form = Form(plan.kind, plan.axis, plan.softcap, plan.steep, plan.wants)
    scale = scale_of(scalars, plan, values.dtype)
    return Block(
        values,
        label,
        targets.soft,
        columns.class_weights,
        scale,
        targets.row_mask,
        columns.class_mask,
        form,
    )


def finish(frame: Frame, sums: Sums, targets: Targets, scalars: Scalars, plan: Plan) -> Objective:
    """Evaluates the unweighted loss from the statistics of whole rows."""
    # The z-loss of an ignored row could overflow, and 0 * inf would reach its gradient.
    shift, scale = keep(targets.row_mask, frame.shift), scale_of(scalars, plan, frame.shift.dtype)
    row = objective(sums, shift, scale, plan.classes, scalars.label_smoothing, scalars.z_loss)
    return with_formula(plan.formula, row, sums, scale, targets.row_mask) if plan.formula else row


def weighted(x: Array, targets: Targets) -> Array:
    x = keep(targets.row_mask, x)
    return x if targets.weights is None else x * targets.weights


def to_rows(loss: Array, mass: Array | None, targets: Targets) -> Rows:
    """Pairs the loss with each row's share of the mean's denominator.

    The share is the row's weight, times `mass`, the class weight of its label, if that is given.
    """
    weight = weighted(jnp.ones_like(targets.row_mask, loss.dtype), targets)
    share = weight if mass is None else weighted(mass, targets)
    if targets.weights is None:
        return Rows(loss, share)
    # Class weights can make the shares cancel where the row weights alone do not.
    shares = (weight,) if mass is None else (weight, share)
    return Rows(loss, share, tuple((x, jnp.sign(weight) * x) for x in shares))


def weigh(row: Objective, frame: Frame, targets: Targets, by_class: bool) -> Rows:
    """Weights each row's loss and metrics. Bad rows get NaN. The class axis stays at size 1."""
    bad = targets.invalid | (targets.row_mask & row.all_masked & row.has_terms)
    rows = to_rows(
        weighted(poison(row.loss, bad), targets), row.mass if by_class else None, targets
    )
    if frame.argmax is None:
        return rows
    nll = poison(row.nll, bad)
    wanted = targets.label if frame.soft_argmax is None else frame.soft_argmax.column
    correct = keep((frame.argmax.column == wanted) & ~jnp.isnan(nll), rows.share)
    return rows._replace(nll=weighted(nll, targets), correct=correct, invalid=targets.invalid)


def public(*parts: Any) -> Any:
    """The first part alone, or a tuple with the others that were asked for."""
    first, *others = (part for part in parts if part is not None)
    return (first, *others) if others else first
