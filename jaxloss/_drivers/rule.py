"""Computes a block's statistics with the chosen back end, and gives them their derivative rule.

A back end returns values only. A `custom_vjp` around the identity then differentiates them as if
`stats.block_sums` had computed them.

`parts` is a number of equal ranges of classes, none of which crosses devices (see `Parts`).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends import choice, xla_cpu
from jaxloss._backends.hopper import dense_call
from jaxloss._backends.xla_gpu import gradient, sweep
from jaxloss._drivers.dense.shards import count_parts, measure, measure_parts, shown_shards
from jaxloss._jax.borrow import borrow_derivative
from jaxloss._jax.mapped import mapped_alike
from jaxloss._jax.refusals import refusing_forward_mode
from jaxloss._math import stats
from jaxloss._math.numerics import poison
from jaxloss._math.stats import Block, Route, RowStats, Sums, Want, keep
from jaxloss._sharding.axes import vary_alike
from jaxloss._sharding.layout import Parts, Shards, follow


def aligned(block: Block) -> Block:
    """The block with all its arrays sharded like its values and varying over the same axes."""
    return vary_alike(jax.tree.map(lambda x: follow(x, block.values), block))


def by_autodiff(block: Block) -> tuple[Block, RowStats]:
    """Like `summarise`, but in plain JAX with no custom derivative rule."""
    block, row = _measure(functools.partial(_two_passes, None), aligned(block))
    return block, row.with_sums(_definition(None, row, block))


def summarise(
    block: Block, implementation: str | None, shards: Shards | None
) -> tuple[Block, RowStats]:
    """The differentiable statistics of an `aligned` block, computed on `shards` if given.

    It also returns the block from which to compute the softmax (see `_with_ignored_rows`).
    """
    # XLA rejects a `shard_map` whose operands are all empty.
    shards = None if block.values.size == 0 else shards or shown_shards(block)
    parts = count_parts(block.values, block.form.axis, shards)

    def on_shard(shard: Block) -> RowStats:
        own = parts if shards is None else count_parts(shard.values, shard.form.axis)
        if choice.uses_dense_kernel(implementation, shard):
            return dense_call.measure(implementation, shard, own, in_xla)[0]
        return in_xla(own, shard)

    route: Route = on_shard if shards is None else functools.partial(measure, on_shard, shards)
    block, row = _measure(route, block)
    return block, with_rule(parts, refusing_forward_mode(block), row)


def summarise_tile(block: Block, known: RowStats | None = None) -> RowStats:
    """`summarise` for a tile of the head, on one device. The block must come from `vary_alike`.

    A `known` shift saves the search for the maximum. The gradient is not computed in slabs
    (`xla_gpu.slabs`), because XLA would store those before it rounds them for a matmul.
    """
    frozen = lax.stop_gradient(block)
    row = in_xla(1, frozen) if known is None else known.with_sums(_definition(1, known, frozen))
    return with_rule(None, block, row)


def with_rule(parts: Parts, block: Block, row: RowStats) -> RowStats:
    """Gives statistics that a back end computed for `block` the custom backward pass."""
    return row.with_sums(_with_vjp(parts, block, row.with_sums(Sums()), row.sums))


def attach(block: Block, row: RowStats, parts: Parts = 1) -> RowStats:
    """Like `with_rule`, but the derivative is plain autodiff of `block_sums`."""
    definition, fixed = functools.partial(_definition, parts), row.with_sums(Sums())
    return row.with_sums(borrow_derivative(row.sums, definition, fixed, vary_alike(block)))


def _measure(route: Route, block: Block) -> tuple[Block, RowStats]:
    if Want.SOFTMAX in block.form.wants:
        return _with_ignored_rows(route, block)
    return block, route(lax.stop_gradient(block))


def _with_ignored_rows(route: Route, block: Block) -> tuple[Block, RowStats]:
    """Computes the statistics of ignored rows too, because the softmax is returned for them.

    The new row mask excludes only ignored rows that hold NaN, which would spoil the gradient.
    """
    block = stats.without_ignored_labels(block)
    assert block.row_mask is not None
    everything = dataclasses.replace(block, row_mask=jnp.ones_like(block.row_mask))
    row = route(lax.stop_gradient(everything))
    assert row.sums.sum_exp_others is not None and row.sums.shifted_target is not None
    has_nan = jnp.isnan(row.sums.sum_exp_others) | jnp.isnan(row.sums.shifted_target)
    row_mask = block.row_mask | ~has_nan
    sums, shift = jax.tree.map(lambda x: keep(row_mask, x), (row.sums, row.shift))
    # The gradients of the loss and of the softmax must be added before they are rounded.
    block = dataclasses.replace(stats.widened(block), row_mask=row_mask)
    return block, row._replace(sums=sums, shift=shift, has_nan=has_nan)


def _by_platform(portable: Callable[..., Any], block: Block, *args: Any, **routes: Any) -> Any:
    """Calls the route of the program's platform, where `routes` has one that is not None."""
    if not choice.traces_for_gpu(block):
        return (routes["cpu"] or portable)(block, *args)
    routes = {platform: route for platform, route in routes.items() if route is not None}
    if not routes:
        return portable(block, *args)
    return lax.platform_dependent(block, *args, default=portable, **routes)


def _on_cpu(function: Callable[..., Any], parts: Parts, block: Block) -> Callable[..., Any] | None:
    if not choice.uses_cpu_formulation(block, parts):
        return None
    return functools.partial(function, choice.is_large_for_cpu(block.values))


def in_xla(parts: Parts, block: Block) -> RowStats:
    on_gpu: Route | None = None
    if choice.uses_sweep(block, parts):
        assert parts is not None
        on_gpu = sweep.sweep if parts == 1 else functools.partial(measure_parts, sweep.sweep, parts)
    on_cpu = _on_cpu(xla_cpu.measure, parts, block)
    return _by_platform(functools.partial(_two_passes, parts), block, cuda=on_gpu, cpu=on_cpu)


def _two_passes(parts: Parts, block: Block) -> RowStats:
    """Finds the maximum, then the sums."""
    row = stats.find_shift(block)
    return row.with_sums(_definition(parts, row, block))


def _definition(parts: Parts, row: RowStats, block: Block) -> Sums:
    return stats.block_sums(block, lax.stop_gradient(row), masked=parts != 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_vjp(parts: Parts, block: Block, row: RowStats, sums: Sums) -> Sums:
    """Returns `sums`, differentiated as `block_sums` is. Only the inputs are saved.

    `row` holds the other statistics, which have no gradient.
    """
    return mapped_alike(sums, (block, row))


def _forward(parts: Parts, block: Block, row: RowStats, sums: Sums) -> tuple[Sums, Any]:
    # A second derivative differentiates this rule, and must not see the sums as constants.
    sums = borrow_derivative(sums, functools.partial(_definition, parts), row, block)
    return mapped_alike(sums, (block, row)), (block, row)


def _backward(parts: Parts, saved: Any, cotangent: Sums) -> tuple[Block, None, None]:
    block, row = saved
    written = choice.uses_written_gradient(block, parts)
    on_gpu = functools.partial(gradient.gradient, parts) if written else None
    portable = functools.partial(_values_gradient, parts)
    on_cpu = _on_cpu(xla_cpu.gradient, parts, block)
    values = _by_platform(portable, block, row, cotangent, cuda=on_gpu, cpu=on_cpu)
    if block.soft is None and block.class_weights is None and block.scale is None:
        others = jax.tree.map(lambda _: None, block)  # Nothing else has a gradient.
    else:
        others = _pull_back(parts, block, row, cotangent)
    return dataclasses.replace(others, values=values), None, None


def _pull_back(parts: Parts, block: Block, row: RowStats, cotangent: Sums) -> Block:
    return jax.vjp(functools.partial(_definition, parts, row), block)[1](cotangent)[0]


def _values_gradient(parts: Parts, block: Block, row: RowStats, cotangent: Sums) -> Array:
    values = _pull_back(parts, block, row, cotangent).values
    if cotangent.sum_exp_others is None and cotangent.shifted_target is not None:
        # Probabilities have no softmax to carry an invalid row's NaN to all of its entries.
        return poison(values, jnp.isnan(cotangent.shifted_target))
    return values


_with_vjp.defvjp(_forward, _backward)
