"""The jitted path of every loss over a dense class axis, on global arrays or on one shard."""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._core import block as blocks
from jaxloss._core.block import Block, Form, Frame, keep
from jaxloss._core.checks import SCALAR_RANGES
from jaxloss._core.faults import report
from jaxloss._core.layout import follow, mesh_of, on_mesh, place, shown_layout, whole
from jaxloss._core.merge import merge
from jaxloss._core.mesh import bound_size, shard_start
from jaxloss._core.metrics import Metrics
from jaxloss._core.numerics import compute_type, poison
from jaxloss._core.objective import Objective, objective
from jaxloss._core.reduction import Rows, reduce_rows
from jaxloss._core.shards import split_classes
from jaxloss._core.statistics import summarise
from jaxloss._core.targets import Targets, make_targets
from jaxloss._losses.request import Inputs, Plan, Scalars

Result: TypeAlias = tuple[Array, Array | None, Metrics | None]


class Canonical(NamedTuple):
    values: Array
    targets: Targets
    class_weights: Array | None
    scalars: Scalars


@functools.partial(jax.jit, static_argnames="plan")
def dense_loss(inputs: Inputs, plan: Plan) -> Any:
    """The loss alone, or a tuple with the softmax and the metrics if they were asked for."""
    evaluate = _evaluate if plan.classes else _without_classes
    mesh = mesh_of(inputs) if plan.shards is None else plan.shards.mesh
    with on_mesh(mesh):
        values = place(inputs.values, shown_layout(inputs.values), mesh)
        result = evaluate(_canonicalise(inputs._replace(values=values), plan), plan)
    loss, *extras = (x for x in result if x is not None)
    return (loss, *extras) if extras else loss


def _canonicalise(inputs: Inputs, plan: Plan) -> Canonical:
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
            report(~allowed(value), f"{name} must be {wanted}")
            checked[name] = poison(value, ~allowed(value))
    return Canonical(values, targets, class_weights, scalars._replace(**checked))


def _evaluate(inputs: Canonical, plan: Plan) -> Result:
    values, targets, class_weights, scalars = inputs
    first = shard_start(values.shape[plan.axis], plan.vocab_axes)
    block = _make_block(inputs, plan, first)

    scale = block.scale
    block, frame, sums = summarise(block, plan.implementation, plan.shards)
    if plan.vocab_axes:
        frame, sums = merge(frame, sums, scale, first, plan.vocab_axes)
    # The z-loss of an ignored row could overflow, and 0 * inf would reach its gradient.
    shift = keep(targets.kept, frame.shift)
    row = objective(sums, shift, scale, plan.classes, scalars.label_smoothing, scalars.z_loss)

    rows = _weigh(row, frame, targets, class_weights is not None, plan)
    loss, metrics = reduce_rows(rows, plan.reduction, scalars.normalizer, plan.batch_axes)
    softmax = None
    if frame.broken is not None:
        defined = (targets.kept | ~frame.broken) & ~row.void
        softmax = _softmax(block, frame.shift, row.log_total, defined).astype(values.dtype)
        softmax = softmax if plan.shards is None else split_classes(softmax, plan.axis, plan.shards)
    return loss, softmax, metrics


def _make_block(inputs: Canonical, plan: Plan, first: Array) -> Block:
    """The block whose classes start at `first`."""
    values, targets, class_weights, scalars = inputs
    axis, dtype = plan.axis, compute_type(values.dtype)
    width = values.shape[axis]
    total = width * bound_size(plan.vocab_axes)
    column = blocks.columns(values, axis)
    real = None if plan.classes == total else column + first < plan.classes

    if class_weights is not None:
        if class_weights.shape == (width,):
            class_weights = jnp.expand_dims(
                class_weights, (*range(axis), *range(axis + 1, values.ndim))
            )
        else:
            class_weights = blocks.look_up(whole(class_weights, mesh_of(values)), column + first)
        class_weights = keep(real, follow(class_weights, values))

    scale = None
    if plan.softcap is not None or scalars.temperature is not None:
        scale = jnp.asarray(plan.softcap or 1, dtype)
        scale = scale if scalars.temperature is None else scale / scalars.temperature

    label = None if targets.label is None else targets.label - first
    smoothed = scalars.label_smoothing is not None
    form = Form(plan.kind, axis, plan.softcap, smoothed, plan.return_metrics, plan.return_softmax)
    return Block(values, label, targets.soft, class_weights, scale, targets.kept, real, form)


def _weigh(row: Objective, frame: Frame, targets: Targets, by_class: bool, plan: Plan) -> Rows:
    def weighted(x: Array) -> Array:
        x = keep(targets.kept, x)
        return (x if targets.weights is None else x * targets.weights).squeeze(plan.axis)

    share = row.mass if by_class else jnp.ones_like(targets.kept, row.loss.dtype)
    bad = targets.invalid | (targets.kept & row.void & row.has_terms)
    rows = Rows(weighted(poison(row.loss, bad)), weighted(share))
    if frame.peak is None:
        return rows
    nll = poison(row.nll, bad)
    wanted = targets.label if frame.soft_peak is None else frame.soft_peak.column
    correct = keep((frame.peak.column == wanted) & ~jnp.isnan(nll), share)
    invalid = targets.invalid.squeeze(plan.axis)
    return rows._replace(nll=weighted(nll), correct=weighted(correct), invalid=invalid)


def _softmax(block: Block, shift: Array, log_total: Array, defined: Array) -> Array:
    scores = blocks.score(keep(defined, keep(block.real, block.values)), block.form)
    power = blocks.exponent(keep(defined, scores - shift), block.scale)
    relative = jnp.exp(keep(block.real, power, -jnp.inf))
    return keep(block.real, keep(defined, relative * jnp.exp(-log_total), jnp.nan))


def _without_classes(inputs: Canonical, plan: Plan) -> Result:
    """Soft labels over no classes: every sum is empty."""
    values, targets, class_weights, scalars = inputs
    zero = values.sum(plan.axis, dtype=compute_type(values.dtype), keepdims=True)
    row = Objective(zero, zero, zero, zero, zero != 0, zero != 0)
    nowhere = blocks.Peak(zero, jnp.full_like(zero, -1, jnp.int32))
    frame = Frame(zero, None, nowhere if plan.return_metrics else None, None)
    targets = targets._replace(label=jnp.zeros_like(nowhere.column))
    rows = _weigh(row, frame, targets, class_weights is not None, plan)
    loss, metrics = reduce_rows(rows, plan.reduction, scalars.normalizer, plan.batch_axes)
    return loss, values if plan.return_softmax else None, metrics
