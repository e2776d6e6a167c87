"""Applies a function to the chunks of a tile in the caller's own program, under plain autodiff.

Every device runs every chunk, and the backward pass runs each again. So this is slower than a
`Loop`, but the function may hold anything that JAX can differentiate.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._math.formula import frozen_unless
from jaxloss._math.tile import Tile, map_tile, take_tokens
from jaxloss._sharding.axes import Arrays, vary_alike


def over_chunks(function: Callable[[Tile], Arrays], tile: Tile, chunk: int) -> Arrays:
    """The function's results, which have a row for each token."""
    tokens, axes = tile.head.shape[0], tile.options.batch_axes
    # Any sum of a gradient over devices then follows the loop, and precedes its rounding.
    head, dtype = tile.head, tile.head.matmuls.dtype
    if head.hidden.dtype.itemsize < dtype.itemsize:
        head = head.replace(hidden=head.hidden.astype(dtype))
    tile = tile._replace(head=vary_alike(head, tile))
    is_whole = chunk is tokens or (isinstance(tokens, int) and chunk >= tokens)
    by_token = map_tile(tile, by_class=lambda x, axis: None, shared=lambda x: None)

    def rows_of(index: Any) -> Tile:
        return take_tokens(index * chunk + jnp.arange(chunk, dtype=jnp.int32), by_token)

    first = by_token if is_whole else rows_of(0)

    # What the function closes over becomes `consts`, whose gradients can then be frozen, and can be
    # summed over the chunks in the compute type.
    closed, types = jax.make_jaxpr(
        lambda rows: function(map_tile(tile, rows, by_token=lambda _, x: x)), return_shape=True
    )(first)
    wide = [x.astype(tile.head.dtype) if _is_traced_half(x) else x for x in closed.consts]

    def step(rows: Tile) -> Arrays:
        used = rows.rows.row_mask.any().astype(jnp.int32)
        used = lax.pmax(used, axes) if axes else used
        pairs = zip(wide, closed.consts, strict=True)
        constants = frozen_unless(used > 0, [x if x is y else x.astype(y.dtype) for x, y in pairs])
        with jax.transfer_guard_host_to_device("allow"):  # For the function's Python numbers.
            found = jax.core.eval_jaxpr(closed.jaxpr, constants, *jax.tree.leaves(rows))
        return jax.tree.unflatten(jax.tree.structure(types), found)

    if is_whole:
        return step(first)
    count = -(-tokens // chunk)
    found = lax.map(jax.checkpoint(lambda i: step(rows_of(i))), jnp.arange(count, dtype=jnp.int32))
    return jax.tree.map(lambda x: x.reshape(count * chunk, x.shape[2])[:tokens], found)


def _is_traced_half(x: Any) -> bool:
    is_traced = isinstance(x, jax.core.Tracer) and isinstance(x, Array)
    return is_traced and x.dtype in (jnp.bfloat16, jnp.float16)
