"""Computes a block's statistics with the chosen back end, and gives them their derivative rule.

A back end returns values only. A `custom_vjp` around the identity then differentiates them as if
`stats.block_sums` had computed them.

`parts` is a number of equal ranges of classes, none of which crosses devices (see `Parts`).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends import choice
from jaxloss._backends.xla.dense import soft_total, sums_alone, values_gradient
from jaxloss._dense.shards import count_parts, measure, shown_shards
from jaxloss._jax.borrow import borrow_derivative
from jaxloss._jax.mapped import mapped_alike
from jaxloss._jax.refusals import refusing_forward_mode
from jaxloss._math import stats
from jaxloss._math.stats import Block, Measure, RowStats, Sums, Want, keep
from jaxloss._sharding.axes import vary_alike
from jaxloss._sharding.layout import Parts, Shards
from jaxloss.typing import Implementation


def by_autodiff(block: Block) -> tuple[Block, RowStats]:
    """Like `summarise`, but in plain JAX with no custom derivative rule."""
    block, row = _measure(stats.definition, block)
    return block, stats.definition(block, row)


def summarise(
    block: Block, implementation: Implementation | None, shards: Shards | None
) -> tuple[Block, RowStats]:
    """The differentiable statistics of an `aligned` block, computed on `shards` if given.

    It also returns the block from which to compute the softmax (see `_with_ignored_rows`).
    """
    # XLA rejects a `shard_map` whose operands are all empty.
    shards = None if block.values.size == 0 else shards or shown_shards(block)
    parts = count_parts(block.values, block.form.axis, shards)

    def on_shard(shard: Block) -> RowStats:
        own = parts if shards is None else count_parts(shard.values, shard.form.axis)
        backend = choice.dense_backend(shard.values, shard.form, implementation)
        return backend.measure(shard, own, implementation)[0]

    route: Measure = on_shard if shards is None else functools.partial(measure, on_shard, shards)
    block, row = _measure(route, block)
    anew = shards is None and implementation in (None, "xla")
    return block, with_rule(parts, refusing_forward_mode(block), row, anew=anew)


def summarise_as_one_sum(block: Block, implementation: Implementation | None) -> Array:
    """The differentiable sum of `stats.soft_terms` over all classes and the rows that count.

    Only rows without labels may be ignored. Their terms are 0 as it is, so the value needs no mask.
    """
    choice.dense_backend(block.values, block.form, implementation)  # For the log.
    parts = count_parts(block.values, block.form.axis)
    total = soft_total(parts, lax.stop_gradient(block.replace(row_mask=None)))
    return _total_with_vjp(refusing_forward_mode(block), total)


def with_rule(parts: Parts, block: Block, row: RowStats, *, anew: bool = False) -> RowStats:
    """Gives statistics that a back end computed for `block` the custom backward pass."""
    return row.with_sums(_with_vjp(parts, anew, block, row.with_sums(Sums()), row.sums))


def attach(block: Block, row: RowStats, parts: Parts) -> RowStats:
    """Like `with_rule`, but the derivative is plain autodiff of `block_sums`."""
    definition, fixed = functools.partial(_definition, parts), row.with_sums(Sums())
    return row.with_sums(borrow_derivative(row.sums, definition, fixed, vary_alike(block)))


def _measure(route: Measure, block: Block) -> tuple[Block, RowStats]:
    if Want.SOFTMAX in block.form.wants:
        return _with_ignored_rows(route, block)
    return block, route(lax.stop_gradient(block))


def _with_ignored_rows(route: Measure, block: Block) -> tuple[Block, RowStats]:
    """Computes the statistics of ignored rows too, because the softmax is returned for them.

    The new row mask excludes only ignored rows that hold NaN, which would spoil the gradient.
    """
    block = stats.without_ignored_labels(block)
    assert block.row_mask is not None
    everything = block.replace(row_mask=jnp.ones_like(block.row_mask))
    row = route(lax.stop_gradient(everything))
    assert row.sums.sum_exp_others is not None and row.sums.shifted_target is not None
    has_nan = jnp.isnan(row.sums.sum_exp_others) | jnp.isnan(row.sums.shifted_target)
    row_mask = block.row_mask | ~has_nan
    sums, shift = jax.tree.map(lambda x: keep(row_mask, x), (row.sums, row.shift))
    # The gradients of the loss and of the softmax must be added before they are rounded.
    block = stats.widened(block).replace(row_mask=row_mask)
    return block, row._replace(sums=sums, shift=shift, has_nan=has_nan)


def _definition(parts: Parts, row: RowStats, block: Block) -> Sums:
    return stats.definition(block, row, masked=parts != 1).sums


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_vjp(parts: Parts, anew: bool, block: Block, row: RowStats, sums: Sums) -> Sums:
    """Returns `sums`, differentiated as `block_sums` is. Only the inputs are saved.

    `row` holds the other statistics, which have no gradient. This body runs only if nothing is
    differentiated. With `anew`, XLA's back end may then replace sums that it laid out for a
    gradient, and those are never computed.
    """
    if anew:
        sums = sums_alone(parts, block, row.with_sums(sums))
    return mapped_alike(sums, (block, row))


def _forward(parts: Parts, anew: bool, block: Block, row: RowStats, sums: Sums) -> tuple[Sums, Any]:
    # A second derivative differentiates this rule, and must not see the sums as constants.
    sums = borrow_derivative(sums, functools.partial(_definition, parts), row, block)
    return mapped_alike(sums, (block, row)), (block, row)


def _backward(parts: Parts, anew: bool, saved: Any, cotangent: Sums) -> tuple[Block, None, None]:
    block, row = saved
    values = values_gradient(parts, block, row, cotangent)
    if block.soft is None and block.class_weights is None and block.scale is None:
        others = jax.tree.map(lambda _: None, block)  # Nothing else has a gradient.
    else:
        others = stats.block_gradient(block, row, cotangent, masked=parts != 1)
    return others.replace(values=values), None, None


_with_vjp.defvjp(_forward, _backward)


def _total_definition(block: Block) -> Array:
    """Ignored rows are masked, as their tangents may be NaN and the cotangent may be infinite."""
    terms = stats.soft_terms(block.replace(row_mask=None))
    return keep(block.row_mask, terms.sum(block.form.axis, keepdims=True)).sum()


@jax.custom_vjp
def _total_with_vjp(block: Block, total: Array) -> Array:
    """Returns `total`, differentiated as `_total_definition` is. Only the inputs are saved."""
    return mapped_alike(total, block)


_total_with_vjp.defvjp(
    lambda block, total: (
        mapped_alike(borrow_derivative(total, _total_definition, block), block),
        block,
    ),
    lambda block, cotangent: (*jax.vjp(_total_definition, block)[1](cotangent), None),
)
