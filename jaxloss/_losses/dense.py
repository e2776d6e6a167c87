"""The jitted path of every loss over a dense class axis, on one device or on one shard."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import checkify

from jaxloss._core import block as blocks
from jaxloss._core.block import Block, Form, Frame, keep
from jaxloss._core.checks import SCALAR_RANGES
from jaxloss._core.merge import merge
from jaxloss._core.metrics import Metrics
from jaxloss._core.numerics import compute_type, poison
from jaxloss._core.objective import Objective, objective
from jaxloss._core.reduction import Rows, reduce_rows
from jaxloss._core.statistics import summarise
from jaxloss._core.targets import Targets, make_targets
from jaxloss._losses.request import Inputs, Plan, Scalars


class Canonical(NamedTuple):
    values: Array
    targets: Targets
    class_weights: Array | None
    scalars: Scalars


class Result(NamedTuple):
    loss: Any
    softmax: Any
    metrics: Metrics | Any

    def public(self) -> Any:
        """The loss alone, or a tuple with what else was asked for."""
        parts = tuple(part for part in self if part is not None)
        return parts if len(parts) > 1 else self.loss


@functools.partial(jax.jit, static_argnames="plan")
def dense_loss(inputs: Inputs, plan: Plan) -> Any:
    return evaluate(canonicalise(inputs, plan), plan).public()


def canonicalise(inputs: Inputs, plan: Plan) -> Canonical:
    values, dtype = inputs.values, compute_type(inputs.values.dtype)
    weights, class_weights, scalars = jax.tree.map(
        lambda x: jnp.asarray(x, dtype), (inputs.weights, inputs.class_weights, inputs.scalars)
    )
    targets = make_targets(
        inputs.labels,
        inputs.mask,
        weights,
        batch=values.shape[: plan.axis] + values.shape[plan.axis + 1 :],
        axis=plan.axis,
        classes=plan.classes,
        ignore_index=plan.ignore_index,
    )
    checked = {}
    for name, value in scalars._asdict().items():
        if value is not None:
            wanted, allowed = SCALAR_RANGES[name]
            checkify.debug_check(allowed(value), f"jaxloss: {name} must be {wanted}")
            checked[name] = poison(value, ~allowed(value))
    return Canonical(values, targets, class_weights, scalars._replace(**checked))


def evaluate(inputs: Canonical, plan: Plan) -> Result:
    values, targets, class_weights, scalars = inputs
    if plan.classes == 0:
        return _without_classes(inputs, plan)
    shard = lax.axis_index(plan.vocab_axes) if plan.vocab_axes else 0
    offset = jnp.asarray(shard * values.shape[plan.axis], jnp.int32)
    block, broken = _make_block(inputs, plan, offset)

    frame, sums = summarise(block, plan.implementation)
    if plan.vocab_axes:
        frame, sums, broken = merge(frame, sums, broken, block.scale, offset, plan.vocab_axes)
    # The z-loss of an ignored row could overflow, and 0 * inf would reach its gradient.
    shift = keep(targets.kept, frame.shift)
    row = objective(sums, shift, block.scale, plan.classes, scalars.label_smoothing, scalars.z_loss)

    rows = _weigh(row, frame, targets, class_weights is not None, plan)
    loss, metrics = reduce_rows(rows, plan.reduction, scalars.normalizer, plan.batch_axes)
    softmax = None
    if broken is not None:
        defined = (targets.kept | ~broken) & ~row.void
        softmax = _softmax(block, frame.shift, row.log_total, defined).astype(values.dtype)
    return Result(loss, softmax, metrics)


def _make_block(inputs: Canonical, plan: Plan, offset: Array) -> tuple[Block, Array | None]:
    """This shard's block and, if the softmax is wanted, the rows that it cannot be formed for."""
    values, targets, class_weights, scalars = inputs
    axis, dtype = plan.axis, compute_type(values.dtype)
    width = values.shape[axis]
    total = width * (lax.axis_size(plan.vocab_axes) if plan.vocab_axes else 1)
    column = blocks.columns(values, axis)
    real = None if plan.classes == total else column + offset < plan.classes

    if class_weights is not None:
        if class_weights.shape != (width,):
            class_weights = jnp.pad(class_weights, (0, total - class_weights.shape[0]))
            class_weights = lax.dynamic_slice_in_dim(class_weights, offset, width)
        class_weights = keep(real, class_weights.reshape(column.shape))

    scale = None
    if plan.softcap is not None or scalars.temperature is not None:
        scale = jnp.asarray(plan.softcap or 1, dtype)
        scale = scale if scalars.temperature is None else scale / scalars.temperature

    live, broken = targets.kept, None
    if plan.return_softmax:
        # Two gradients reach the logits, and must be added before they are rounded.
        values = values.astype(dtype)
        # An ignored row still has a softmax, unless it holds what would spoil the gradient.
        broken = ~(blocks.score(keep(real, values), _form(inputs, plan)) < jnp.inf)
        broken = broken.any(axis, keepdims=True)
        live |= ~broken

    label = None if targets.label is None else targets.label - offset
    block = Block(
        values, label, targets.soft, class_weights, scale, live, real, _form(inputs, plan)
    )
    return block, broken


def _form(inputs: Canonical, plan: Plan) -> Form:
    smoothed = inputs.scalars.label_smoothing is not None
    return Form(plan.kind, plan.axis, plan.softcap, spread=smoothed, peaks=plan.return_metrics)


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
    return Result(loss, values if plan.return_softmax else None, metrics)
