"""The jitted path of every loss over a dense class axis, on global arrays or on one shard."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends import choice
from jaxloss._backends.report import reporting_jit
from jaxloss._dense.class_mask import read_class_mask, restricted
from jaxloss._dense.empty_rows import has_labels, may_glance
from jaxloss._dense.rule import by_autodiff, summarise, summarise_as_one_sum
from jaxloss._dense.shards import split_classes
from jaxloss._jax.origin import INLINE
from jaxloss._math import stats
from jaxloss._math.merge import counted_from
from jaxloss._math.metrics import Metrics
from jaxloss._math.numerics import compute_type, nan_or_one
from jaxloss._math.objectives import Objective
from jaxloss._math.options import Inputs, Options
from jaxloss._math.reduction import reduce_rows
from jaxloss._math.rows import Rows
from jaxloss._math.stages import (
    aligned,
    canonicalise,
    describe_columns,
    finish,
    log_prob,
    make_block,
    merge_shards,
    public,
    row_entropy,
    weigh,
    with_shares,
)
from jaxloss._math.stats import Block, RowStats, Sums, Want, keep
from jaxloss._sharding.axes import shard_start
from jaxloss._sharding.layout import AnyMesh, explicit_spec, mesh_of, on_mesh, place


def _jitted(function: Callable[[Inputs], Any]) -> Callable[[Inputs], Any]:
    """`function` in a `jit`, which is inlined if a choice depends on where its inputs come from.

    Inside the caller's own function, a lowering can see how the logits and the soft labels are
    computed; see `_backends/hopper/dense.py` and `empty_rows.py`.
    """
    apart, inlined = reporting_jit()(function), reporting_jit(inline=INLINE)(function)

    def call(inputs: Inputs) -> Any:
        looks = choice.faster_than_xla(inputs) is not None or may_glance(inputs)
        return (inlined if looks else apart)(inputs)

    return call


@_jitted
def dense_loss(inputs: Inputs) -> Any:
    """The loss alone, or a tuple with the softmax and the metrics if they were asked for."""
    with on_mesh(_mesh(inputs)):
        given, rows, options = begin(inputs)
        axis, shards = options.form.axis, options.shards
        if not options.classes:
            return _without_classes(given.values, rows, options)
        if _is_one_sum(inputs):
            return _as_one_sum(given, rows, options)
        block, row = _of_whole_rows(given, options)
        (result, loss, metrics), softmax = conclude(row, rows, options), None
        if row.has_nan is not None:
            all_masked, log_total = (
                jnp.expand_dims(x, axis) for x in (result.all_masked, result.log_total)
            )
            defined = (rows.row_mask | ~row.has_nan) & ~all_masked
            softmax = _softmax(block, row.shift, log_total, defined)
            softmax = softmax.astype(given.values.dtype)
            softmax = softmax if shards is None else split_classes(softmax, axis, shards)
        return public(loss, softmax, metrics)


@_jitted
def dense_log_probs(inputs: Inputs) -> Any:
    """The labels' log-probabilities, in a tuple with the entropy if that was asked for."""
    with on_mesh(_mesh(inputs)):
        block, rows, options = begin(inputs)
        row, rows = _squeezed(_of_whole_rows(block, options)[1], rows, options)
        result = finish(row, rows, options)
        entropy = row_entropy(result, row, rows, options) if options.form.wants_entropy else None
        return public(log_prob(result, rows), entropy)


def _of_whole_rows(given: Block, options: Options) -> tuple[Block, RowStats]:
    """The block from which to compute the softmax, and the statistics over all class shards."""
    if options.implementation == "autodiff":
        choice.dense_backend(given.values, given.form, "autodiff")  # For the log.
        block, row = by_autodiff(given)
    else:
        block, row = summarise(given, options.implementation, options.shards)
    if options.vocab_axes:
        first = shard_start(given.values.shape[options.form.axis], options.vocab_axes)
        row = merge_shards(counted_from(first, row), options)
    return block, row


def _is_one_sum(inputs: Inputs) -> bool:
    """Whether the loss is `-sum(labels * scores)` over all entries, up to a mean's denominator."""
    options = inputs.options
    linear = options.form.kind != "logits" and options.wants == Want.SOFT_LABELS
    rows_are_alike = inputs.mask is None and inputs.weights is None
    summed = options.reduction != "none" and not options.vocab_axes
    return linear and rows_are_alike and summed and options.implementation != "autodiff"


def _as_one_sum(block: Block, rows: Rows, options: Options) -> Array:
    """Such a loss, with no step for each row between the entries and their sum.

    XLA then writes the gradient in the loop of that sum on a GPU, whatever the number of classes.
    """
    losses = with_shares(0 - summarise_as_one_sum(block, options.implementation), None, rows)
    return reduce_rows(losses, options.reduction, options.normalizer, options.batch_axes)[0]


def _mesh(inputs: Inputs) -> AnyMesh:
    shards = inputs.options.shards
    return mesh_of(inputs) if shards is None else shards.mesh


def begin(inputs: Inputs) -> tuple[Block, Rows, Options]:
    """The steps before the statistics: canonicalises the inputs and builds their block."""
    values = place(inputs.values, explicit_spec(inputs.values), _mesh(inputs))
    inputs, axis = inputs._replace(values=values), inputs.options.form.axis
    own = None if inputs.class_mask is None else read_class_mask(inputs)
    present = None if own is None else own.size > 0
    if inputs.options.skips_empty:
        present = has_labels(inputs, None if own is None else own.mask)
        if own is not None and own.malformed is not None:
            present |= own.malformed  # An additive mask drops every label, and must not pass.
    dtype, width = compute_type(values.dtype), values.shape[axis]
    rows, class_weights, options = canonicalise(inputs, dtype, width, present)
    columns = describe_columns(stats.columns(values, axis), axis, class_weights, options)
    if own is not None:
        rows, columns = restricted(rows, own), columns._replace(class_mask=own.mask)
    return aligned(make_block(values, rows, columns, options)), rows, options


def conclude(
    row: RowStats, rows: Rows, options: Options
) -> tuple[Objective, Array, Metrics | None]:
    """The steps after the statistics: each row's loss, the one that was asked for, and metrics."""
    row, rows = _squeezed(row, rows, options)
    result = finish(row, rows, options)
    return result, *_reduce(result, row, rows, options)


def _squeezed(row: RowStats, rows: Rows, options: Options) -> tuple[RowStats, Rows]:
    """Both without the class axis. A CPU does not vectorise a loop whose last axis has size 1."""
    return jax.tree.map(lambda x: x.squeeze(options.form.axis), (row, rows._replace(soft=None)))


def _reduce(
    result: Objective, row: RowStats, rows: Rows, options: Options
) -> tuple[Array, Metrics | None]:
    losses = weigh(result, row, rows, options)
    return reduce_rows(losses, options.reduction, options.normalizer, options.batch_axes)


def _softmax(block: Block, shift: Array, log_total: Array, defined: Array) -> Array:
    scores = stats.score(keep(defined, keep(block.class_mask, block.values)), block.form)
    distance = stats.distance_from(shift, scores, block.scale, block.form.needs_tanh_tie_fix)
    power = stats.exponent(keep(defined, distance), block.scale)
    relative = jnp.exp(keep(block.class_mask, power, -jnp.inf))
    undefined = nan_or_one(~defined).astype(relative.dtype)
    return keep(block.class_mask, jnp.where(defined, relative * jnp.exp(-log_total), undefined))


def _without_classes(values: Array, rows: Rows, options: Options) -> Any:
    """The result for soft labels over zero classes, where every sum is empty."""
    zero = values.sum(options.form.axis, dtype=compute_type(values.dtype), keepdims=True)
    nowhere = stats.Argmax(zero, jnp.full_like(zero, -1, jnp.int32))
    row = RowStats(Sums(), zero, argmax=nowhere if Want.ARGMAX in options.wants else None)
    row, rows = _squeezed(row, rows._replace(label=jnp.zeros_like(nowhere.column)), options)
    zero = row.shift
    result = Objective(zero, zero, zero, zero, zero, zero != 0, zero != 0)
    loss, metrics = _reduce(result, row, rows, options)
    return public(loss, values if Want.SOFTMAX in options.wants else None, metrics)
