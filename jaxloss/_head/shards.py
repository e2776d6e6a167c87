"""Puts the fused head's operands in a `shard_map`, and gives each device its tile."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxloss._head.exchange import Exchange, Rounds
from jaxloss._head.placement import Placement
from jaxloss._math.tile import Tile, map_tile
from jaxloss._sharding.axes import Arrays, shard_start, varying
from jaxloss._sharding.layout import (
    Layout,
    count_shards,
    explicit_spec,
    fold,
    mesh_of,
    pad_to,
    place,
    spec_for,
    unfold,
)


@dataclasses.dataclass(frozen=True)
class _Entry:
    """How one array enters the `shard_map`."""

    layout: Layout
    exchange: Exchange | None = None


class Ungathered(NamedTuple):
    """A device's own hidden states, as `[tokens, features]`, and the rounds that gather them."""

    hidden: Array
    rounds: Rounds


def on_shards(
    function: Callable[[Tile, bool, Ungathered | None], tuple[Arrays, Arrays]],
    tile: Tile,
    placement: Placement | None,
    reduce_dtype: np.dtype | None,
    widens_weight: bool,
    chunk: int | None,
) -> tuple[Arrays, Arrays]:
    """Calls `function` on each device's tile, with the batch flattened, and says if it is widened.

    It returns results for each token, which get the batch shape back here, and totals. Classes and
    tokens are padded with zeros until they divide evenly over their shards. If it is also given
    ungathered hidden states and uses only those, the tile's are never gathered.
    """
    leader, matmuls, asked = tile.head.hidden, tile.head.matmuls, reduce_dtype is not None
    batch = leader.shape[:-1]
    exchange = Exchange(matmuls.dtype, tile.head.dtype if reduce_dtype is None else reduce_dtype)

    def local(tile: Tile, axes: frozenset[Any], gathers: tuple[Layout | None, ...]) -> Any:
        """The hidden states and the weight are widened where `gathers` has a layout."""
        ungathered = None
        if rounds := Rounds.plan(exchange, tile, gathers[0] or (), chunk):
            own = exchange.shared(tile.head.hidden, (), axes)
            ungathered = Ungathered(lax.collapse(own, 0, -1), rounds)
        hidden, weight = (
            x if layout is None else exchange.shared(x, layout, axes)
            for x, layout in zip((tile.head.hidden, tile.head.weight), gathers, strict=True)
        )
        tile, shape = tile.with_head(hidden=hidden, weight=weight), hidden.shape[:-1]
        flat = map_tile(tile, by_token=lambda x: x.reshape(math.prod(shape), x.shape[-1]))
        each, totals = function(flat, gathers[1] is not None, ungathered)
        return jax.tree.map(lambda x: x.reshape((*shape, *x.shape[1:])), each), totals

    if placement is None or math.prod(batch) == 0:
        tile = jax.tree.map(lambda x: place(x, (), mesh_of(leader)), tile)
        axes, operands = varying(tile), (tile.head.hidden, tile.head.weight)  # In a user's map.
        return local(
            tile, axes, tuple(() if asked and varying(x) != axes else None for x in operands)
        )

    mesh, tokens, classes = placement.mesh, placement.tokens, placement.classes
    for_tokens, for_weight = placement.gather_tokens_over, placement.gather_weight_over
    token_axes = sum(tokens, ())
    widened = any(for_tokens) or (asked and bool(classes)), bool(token_axes) and widens_weight

    def resized(x: Array, sizes: tuple[int, ...]) -> Array:
        """Pads or cuts the batch dimensions, each Explicit shard by itself, so no token moves."""
        if x.shape[: len(sizes)] == sizes:
            return x
        x = place(x, shown := explicit_spec(leader)[:-1], mesh)
        for axis, size in enumerate(sizes):
            if change := (size - x.shape[axis]) // (parts := count_shards(mesh, shown[axis])):
                x = fold(x, axis, parts)
                widths = [(0, change * (i == axis + 1), 0) for i in range(x.ndim)]
                x = unfold(lax.pad(x, jnp.zeros((), x.dtype), widths), axis)
        return x

    def spread(x: Array, entry: _Entry) -> Array:
        for axis, axes in enumerate(entry.layout):
            if x.shape[axis] % (count := count_shards(mesh, axes)):
                shown = explicit_spec(x)
                x = pad_to(place(x, (*shown[:axis], (), *shown[axis + 1 :]), mesh), axis, count)
        return (place if entry.exchange is None else entry.exchange.placed)(x, entry.layout, mesh)

    def by_class(axis: int, others: Layout = ((), ())) -> Layout:
        return tuple(classes * (i == axis) + axes for i, axes in enumerate(others))

    split = tuple(a + b for a, b in zip(tokens, for_tokens, strict=True))
    sizes = tuple(n + -n % count_shards(mesh, axes) for n, axes in zip(batch, split, strict=True))
    tile = map_tile(tile, by_token=lambda x: resized(x, sizes))
    entries = map_tile(
        tile,
        by_token=lambda _: _Entry((*tokens, ())),
        by_class=lambda _, axis: _Entry(by_class(axis)),
        shared=lambda _: _Entry(()),
    )
    # An argument with a value for each class is split as the logits are, and exchanged with them.
    is_wide = (x.shape[-1] == tile.head.classes > 1 for x in tile.rows.extras)
    entries = entries.with_rows(extras=tuple(_Entry((*tokens, classes * x)) for x in is_wide))
    if widened[0]:
        entries = entries.with_head(hidden=_Entry((*split, ()), exchange))
    if widened[1]:
        entries = entries.with_head(
            weight=_Entry(by_class(matmuls.class_axis, for_weight), exchange)
        )
    if (teacher := entries.teacher) is not None:
        theirs = teacher.matmuls
        weight = _Entry(by_class(theirs.class_axis), Exchange(theirs.dtype, theirs.dtype))
        entries = entries._replace(teacher=teacher.replace(weight=weight))

    def on_shard(tile: Tile) -> tuple[Arrays, Arrays]:
        options, columns = tile.options, tile.columns
        options = options.replace(
            vocab_axes=options.vocab_axes + classes, batch_axes=options.batch_axes + token_axes
        )
        width = -(-all_classes // count_shards(mesh, classes))
        columns = columns._replace(first=columns.first + shard_start(width, classes))
        gathers = for_tokens if widened[0] else None, for_weight if widened[1] else None
        return local(
            tile._replace(options=options, columns=columns),
            frozenset(classes + token_axes),
            gathers,
        )

    all_classes, tile = tile.head.classes, jax.tree.map(spread, tile, entries)
    specs = jax.tree.map(lambda x, entry: spec_for(x, entry.layout), tile, entries)
    results = PartitionSpec(*(axes or None for axes in tokens)), PartitionSpec()
    each, totals = jax.shard_map(
        on_shard, mesh=mesh, in_specs=(specs,), out_specs=results, check_vma=placement.check_vma
    )(tile)

    def restore(x: Array) -> Array:
        return place(resized(x, batch), explicit_spec(leader)[:-1], mesh)

    return jax.tree.map(restore, each), totals
