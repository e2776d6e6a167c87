"""The steps before and after the row statistics, shared by the dense losses and the fused head."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._checks import SCALAR_RANGES
from jaxloss._math import stats
from jaxloss._math.merge import Devices, merge
from jaxloss._math.numerics import at_least, compute_type, poison, times
from jaxloss._math.objectives import Objective, entropy, objective
from jaxloss._math.options import Inputs, Options, scalar, within_range
from jaxloss._math.reduction import RowLosses, divides_by_weights, negative
from jaxloss._math.rows import Rows, for_each_row, make_rows
from jaxloss._math.stats import Block, RowStats, Want, keep
from jaxloss._sharding.axes import bound_size, shard_start, vary_alike
from jaxloss._sharding.layout import explicit_spec, follow, mesh_of, place, whole


class Columns(NamedTuple):
    """A description of a block's columns, shaped to broadcast against its logits."""

    first: Array  # The class in its first column.
    class_mask: Array | None
    class_weights: Array | None


def canonicalise(
    inputs: Inputs, dtype: Any, width: int, present: Array | None = None
) -> tuple[Rows, Array | None, Options]:
    """The labels and masks as `Rows`, then the class weights and the options, in `dtype`.

    This shard has `width` columns. Rows that are not `present` are ignored.
    """
    given = inputs.weights, inputs.class_weights, inputs.options.replace(constants=None)
    weights, class_weights, options = jax.tree.map(lambda x: jnp.asarray(x, dtype), given)

    def widened(x: Array) -> Array:
        """Floats get at least `dtype`, in which their gradients are then summed."""
        wide = at_least(x.dtype, dtype)
        return x if wide == x.dtype else x.astype(wide)

    rows = make_rows(
        inputs.labels,
        inputs.mask,
        weights,
        values=inputs.values,
        axis=options.form.axis,
        classes=options.classes,
        ignore_index=options.ignore_index,
        present=present,
    )
    if divides_by_weights(options.reduction, options.normalizer):
        rows = _with_signs_checked(rows, class_weights, width, options)
    arguments = (
        for_each_row(widened(x), inputs.values, options.form.axis) for x in inputs.arguments
    )
    temperature = inputs.temperature
    if temperature is not None:
        temperature = for_each_row(temperature.astype(dtype), inputs.values, options.form.axis)
        temperature = within_range("temperature", keep(rows.row_mask, temperature, 1))
    layout, mesh = explicit_spec(inputs.values)[:-1], mesh_of(inputs.values)
    slots = tuple(place(x, layout, mesh) for x in inputs.slots)
    rows = rows._replace(arguments=tuple(arguments), temperature=temperature, slots=slots)

    def flattened(x: Array) -> Array:
        batch = inputs.values.shape[:-1]
        if x.shape[:-1] == batch and x.ndim > len(batch):
            return x  # Its last axis may stay split, as the classes are.
        x = place(x, layout, mesh).reshape(
            (*x.shape[: len(batch)], math.prod(x.shape[len(batch) :]))
        )
        return place(jnp.broadcast_to(x, (*batch, x.shape[-1])), layout, mesh)

    rows, constants = (
        rows._replace(extras=tuple(map(flattened, inputs.extras))),
        inputs.options.constants,
    )
    # Those of a row loss may be as large as the weight, and often have no gradient.
    checked = {"constants": jax.tree.map(widened, constants) if options.formula else constants}
    for name in SCALAR_RANGES:
        if (value := getattr(options, name, None)) is not None:
            checked[name] = within_range(name, value)
    if options.shares is not None:
        smaller = within_range("beta", jnp.minimum(*lax.stop_gradient(options.shares)))
        checked["shares"] = tuple(poison(scalar(x), jnp.isnan(smaller)) for x in options.shares)
    return rows, class_weights, options.replace(**checked)


def _with_signs_checked(
    rows: Rows, class_weights: Array | None, width: int, options: Options
) -> Rows:
    """`rows`, invalid where a row's weight is negative, or everywhere if a class's is."""
    invalid = rows.invalid
    if rows.weights is not None:
        invalid |= negative("weights", rows.weights < 0)
    if class_weights is not None:
        axes = options.vocab_axes if class_weights.shape == (width,) else ()
        number = stats.columns(class_weights, 0) + shard_start(width, axes)
        count = ((class_weights < 0) & (number < options.classes)).sum(dtype=jnp.int32)
        count = lax.psum(count, axes) if axes else count
        invalid |= negative("class_weights", rows.row_mask & (count > 0))
    return rows._replace(invalid=invalid)


def describe_columns(
    column: Array, axis: int, class_weights: Array | None, options: Options
) -> Columns:
    """Describes this shard's columns. `column` counts 0, 1, 2, ... along `axis`."""
    width = column.shape[axis]
    first = shard_start(width, options.vocab_axes)
    padded = options.classes != width * bound_size(options.vocab_axes)
    class_mask = column + first < options.classes if padded else None
    if class_weights is not None:
        if class_weights.shape == (width,):
            others = (*range(axis), *range(axis + 1, column.ndim))
            class_weights = jnp.expand_dims(class_weights, others)
        else:
            class_weights = stats.look_up(whole(class_weights, mesh_of(column)), column + first)
        class_weights = keep(class_mask, follow(class_weights, column))
    return Columns(first, class_mask, class_weights)


def scale_of(options: Options, dtype: Any) -> Array | None:
    """The scale, `softcap / temperature`, or None if the call has neither."""
    if options.form.softcap is None and options.temperature is None:
        return None
    scale = jnp.asarray(options.form.softcap or 1, compute_type(dtype))
    return scale if options.temperature is None else scale / options.temperature


def merge_shards(row: RowStats, options: Options) -> RowStats:
    """The statistics of whole rows, from those of the class shards."""
    if not options.vocab_axes:
        return row
    group = Devices(options.vocab_axes)
    return merge(group, [row], scale_of(options, row.shift.dtype), options.form.needs_tanh_tie_fix)


def make_block(values: Any, rows: Rows, columns: Columns, options: Options) -> Block:
    label = None if rows.label is None else rows.label - columns.first
    scale = scale_of(options, values.dtype)
    masks = rows.row_mask, columns.class_mask
    return Block(values, label, rows.soft, columns.class_weights, scale, *masks, options.form)


def aligned(block: Block) -> Block:
    """The block with all its arrays sharded like its values and varying over the same axes."""
    return vary_alike(jax.tree.map(lambda x: follow(x, block.values), block))


def finish(row: RowStats, rows: Rows, options: Options) -> Objective:
    """Evaluates the unweighted loss from the statistics of whole rows."""
    # The z-loss of an ignored row could overflow, and 0 * inf would reach its gradient.
    shift, scale = keep(rows.row_mask, row.shift), scale_of(options, row.shift.dtype)
    smoothing, z_loss, formula = options.label_smoothing, options.z_loss, options.formula
    classes = options.classes if rows.classes is None else rows.classes.astype(shift.dtype)
    result = objective(row.sums, shift, scale, classes, smoothing, z_loss)
    if formula is None:
        return result
    given = [log_prob(result, rows)]
    given += [row_entropy(result, row, rows, options)] if formula.with_entropy else []
    loss = formula.of_rows(options.constants, rows.row_mask, *given, *rows.arguments)
    return result._replace(loss=times(result.mass, loss))


def log_prob(result: Objective, rows: Rows) -> Array:
    """The label's log-probability: 0 if the row is ignored, and NaN if it is invalid."""
    assert result.target_nll is not None
    return _checked(0 - result.target_nll, result, rows)


def row_entropy(result: Objective, row: RowStats, rows: Rows, options: Options) -> Array:
    """Likewise, the entropy of the softmax."""
    scale = scale_of(options, row.shift.dtype)
    return _checked(entropy(row.sums, result, scale), result, rows)


def logsumexp(result: Objective, rows: Rows) -> Array:
    """Likewise, that of the final logits."""
    return _checked(result.log_normaliser, result, rows)


def _checked(x: Array, result: Objective, rows: Rows) -> Array:
    return keep(rows.row_mask, poison(x, rows.invalid | (rows.row_mask & result.all_masked)))


def weighted(x: Array, rows: Rows) -> Array:
    x = keep(rows.row_mask, x)
    return x if rows.weights is None else x * rows.weights


def with_shares(loss: Array, mass: Array | None, rows: Rows) -> RowLosses:
    """Pairs the loss with each row's share of the mean's denominator.

    The share is the row's weight, times `mass`, the class weight of its label, if that is given.
    """
    mass = jnp.ones_like(rows.row_mask, loss.dtype) if mass is None else mass
    return RowLosses(loss, weighted(mass, rows))


def _is_bad(result: Objective, rows: Rows) -> Array:
    return rows.invalid | (rows.row_mask & result.all_masked & result.has_terms)


def weighted_loss(result: Objective, rows: Rows) -> Array:
    """Each row's loss times its weight: 0 if the row is ignored, and NaN if it is invalid."""
    return weighted(poison(result.loss, _is_bad(result, rows)), rows)


def weigh(result: Objective, row: RowStats, rows: Rows, options: Options) -> RowLosses:
    """The weighted loss and metrics of each row, in the shape of `result`."""
    mass = result.mass if Want.CLASS_WEIGHTS in options.wants else None
    soft_shares = Want.WEIGHTED_SOFT_LABELS in options.wants
    if soft_shares and divides_by_weights(options.reduction, options.normalizer):
        signed = negative("soft labels that class_weights weigh", result.mass < 0)
        rows = rows._replace(invalid=rows.invalid | signed)
    losses = with_shares(weighted_loss(result, rows), mass, rows)
    if row.argmax is None:
        return losses
    nll = poison(result.nll, _is_bad(result, rows))
    wanted = rows.label if row.soft_argmax is None else row.soft_argmax.column
    correct = keep((row.argmax.column == wanted) & ~jnp.isnan(nll), losses.share)
    return losses._replace(nll=weighted(nll, rows), correct=correct, invalid=rows.invalid)


def public(*parts: Any) -> Any:
    """The first part alone, or a tuple with the others that were asked for."""
    first, *others = (part for part in parts if part is not None)
    return (first, *others) if others else first
