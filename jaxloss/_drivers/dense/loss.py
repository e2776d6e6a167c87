"""The jitted path of every loss over a dense class axis, on global arrays or on one shard."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends import choice
from jaxloss._backends.report import reporting_jit
from jaxloss._drivers.dense.shards import split_classes
from jaxloss._drivers.rule import aligned, by_autodiff, summarise
from jaxloss._drivers.stages import (
    Canonical,
    canonicalise,
    describe_columns,
    finish,
    make_block,
    merge_rows,
    public,
    weigh,
)
from jaxloss._math import stats
from jaxloss._math.metrics import Metrics
from jaxloss._math.numerics import compute_type, nan_or_one
from jaxloss._math.objectives import Objective
from jaxloss._math.options import Inputs, Plan
from jaxloss._math.reduction import reduce_rows
from jaxloss._math.stats import Block, Frame, Sums, Want, keep
from jaxloss._sharding.axes import shard_start
from jaxloss._sharding.layout import AnyMesh, mesh_of, on_mesh, place, shown_layout

Result: TypeAlias = tuple[Array, Array | None, Metrics | None]


@reporting_jit("plan")
def dense_loss(inputs: Inputs, plan: Plan) -> Any:
    """The loss alone, or a tuple with the softmax and the metrics if they were asked for."""
    with on_mesh(_mesh(inputs, plan)):
        if not plan.classes:
            return public(*_without_classes(_canonical(inputs, plan), plan))
        canonical, given = begin(inputs, plan)
        if plan.implementation == "autodiff":
            choice.report_autodiff(given)
            block, frame, sums = by_autodiff(given)
        else:
            block, frame, sums = summarise(given, plan.implementation, plan.shards)
        if plan.vocab_axes:
            first = shard_start(given.values.shape[plan.axis], plan.vocab_axes)
            frame, sums = merge_rows(frame, sums, first, canonical.scalars, plan)
        return public(*conclude(canonical, block, frame, sums, plan))


def _mesh(inputs: Inputs, plan: Plan) -> AnyMesh:
    return mesh_of(inputs) if plan.shards is None else plan.shards.mesh


def _canonical(inputs: Inputs, plan: Plan) -> Canonical:
    values = place(inputs.values, shown_layout(inputs.values), _mesh(inputs, plan))
    return canonicalise(inputs._replace(values=values), plan)


def begin(inputs: Inputs, plan: Plan) -> tuple[Canonical, Block]:
    """The steps before the statistics: canonicalises the inputs and builds their block."""
    values, targets, class_weights, scalars = canonical = _canonical(inputs, plan)
    columns = describe_columns(stats.columns(values, plan.axis), plan.axis, class_weights, plan)
    return canonical, aligned(make_block(values, targets, columns, scalars, plan))


def conclude(inputs: Canonical, block: Block, frame: Frame, sums: Sums, plan: Plan) -> Result:
    """The steps after the statistics of whole rows: the loss, the softmax and the metrics."""
    values, targets, _, scalars = inputs
    row = finish(frame, sums, targets, scalars, plan)
    loss, metrics = _reduce(row, frame, inputs, plan)
    softmax = None
    if frame.has_nan is not None:
        defined = (targets.row_mask | ~frame.has_nan) & ~row.all_masked
        softmax = _softmax(block, frame.shift, row.log_total, defined).astype(values.dtype)
        softmax = softmax if plan.shards is None else split_classes(softmax, plan.axis, plan.shards)
    return loss, softmax, metrics


def _reduce(
    row: Objective, frame: Frame, inputs: Canonical, plan: Plan
) -> tuple[Array, Metrics | None]:
    rows = weigh(row, frame, inputs.targets, inputs.class_weights is not None)
    rows = jax.tree.map(lambda x: x.squeeze(plan.axis), rows)
    return reduce_rows(rows, plan.reduction, inputs.scalars.normalizer, plan.batch_axes)


def _softmax(block: Block, shift: Array, log_total: Array, defined: Array) -> Array:
    scores = stats.score(keep(defined, keep(block.class_mask, block.values)), block.form)
    distance = stats.distance_from(shift, scores, block.scale, block.form.steep)
    power = stats.exponent(keep(defined, distance), block.scale)
    relative = jnp.exp(keep(block.class_mask, power, -jnp.inf))
    undefined = nan_or_one(~defined).astype(relative.dtype)
    return keep(block.class_mask, jnp.where(defined, relative * jnp.exp(-log_total), undefined))


def _without_classes(inputs: Canonical, plan: Plan) -> Result:
    """The result for soft labels over zero classes, where every sum is empty."""
    values, targets = inputs.values, inputs.targets
    zero = values.sum(plan.axis, dtype=compute_type(values.dtype), keepdims=True)
    row = Objective(zero, zero, zero, zero, zero != 0, zero != 0)
    nowhere = stats.Argmax(zero, jnp.full_like(zero, -1, jnp.int32))
    frame = Frame(zero, None, nowhere if Want.ARGMAX in plan.wants else None, None)
    targets = targets._replace(label=jnp.zeros_like(nowhere.column))
    loss, metrics = _reduce(row, frame, inputs._replace(targets=targets), plan)
    return loss, values if Want.SOFTMAX in plan.wants else None, metrics
