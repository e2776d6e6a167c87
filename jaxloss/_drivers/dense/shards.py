"""The statistics of a global block, computed shard by shard in a `shard_map`.

Only values are computed here. Their derivative is taken on the global block, where it is
elementwise. So the gradient is sharded like the logits, even if they are replicated or split
unevenly, and is never gathered to get there.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.sharding import AxisType

from jaxloss._math.merge import Devices, counted_from, merge, merge_stacked
from jaxloss._math.stats import Block, Route, RowStats, holds
from jaxloss._sharding.axes import Axes, shard_start, vary_alike
from jaxloss._sharding.layout import (
    AnyMesh,
    Parts,
    Shards,
    axes_of,
    constrain,
    count_shards,
    fold,
    follow,
    hidden_shards,
    mesh_of,
    pad_to,
    place,
    shown_layout,
    spec_for,
)


def shown_shards(block: Block) -> Shards | None:
    """The sharding in the block's type, if it splits the classes and XLA can add no other split."""
    mesh, layout = mesh_of(block.values), shown_layout(block.values)
    return Shards(mesh, layout) if layout[block.form.axis] and hidden_shards(mesh) == 1 else None


def split_classes(x: Array, axis: int, shards: Shards) -> Array:
    """Shards the classes of `x`, if they divide evenly. The rows keep their sharding."""
    mesh, vocab_axes, shown = shards.mesh, shards.layout[axis], shown_layout(x)
    if not vocab_axes or x.size == 0 or x.shape[axis] % count_shards(mesh, vocab_axes):
        return x
    if set(vocab_axes) <= set(axes_of(mesh, AxisType.Auto)):
        return constrain(x, {axis: vocab_axes}, mesh)
    return place(x, (*shown[:axis], vocab_axes, *shown[axis + 1 :]), mesh)


def count_parts(x: Array, axis: int, shards: Shards | None = None) -> Parts:
    """A number of equal ranges of classes that no sharding can cut, or None. See `Parts`."""
    shards = shards or Shards(mesh_of(x), shown_layout(x))
    auto = axes_of(shards.mesh, AxisType.Auto)
    spoken_for = tuple(name for axes in shards.layout for name in axes if name in auto)
    count = hidden_shards(shards.mesh) // count_shards(shards.mesh, spoken_for)
    count *= count_shards(shards.mesh, shards.layout[axis])
    # JAX refuses look-ups along an Explicit axis even if it has one shard.
    return None if x.shape[axis] % count or (count == 1 and shown_layout(x)[axis]) else count


def measure(route: Route, shards: Shards, block: Block) -> RowStats:
    """Runs `route` on each shard of a block that carries no gradient, and merges the results."""
    vocab_axes = shards.layout[block.form.axis]
    padded = _padded(block, count_shards(shards.mesh, vocab_axes), shards.mesh)
    result = _sealed(functools.partial(_on_shard, route, vocab_axes), shards, vocab_axes)(padded)
    return _as_a_whole(block, result)


def measure_parts(route: Route, parts: int, block: Block) -> RowStats:
    """Like `measure`, for a sharding that the types do not show.

    The ranges of classes are stacked along a new axis, which the compiler is left to shard.
    """
    axis, classes = block.form.axis, block.values.shape[block.form.axis]
    axes = jax.tree.map(lambda x: axis if x.ndim and x.shape[axis] == classes else None, block)
    folded = jax.tree.map(lambda x, at: x if at is None else fold(x, at, parts), block, axes)
    first = jnp.arange(0, classes, classes // parts, dtype=jnp.int32)
    rows = jax.vmap(functools.partial(_from_class, route), (0, axes))(first, folded)
    return _as_a_whole(block, merge_stacked(rows, block.scale, block.form.steep))


def _on_shard(route: Route, axes: Axes, block: Block) -> RowStats:
    row = _from_class(route, shard_start(block.values.shape[block.form.axis], axes), block)
    return merge(Devices(axes), [row], block.scale, block.form.steep)


def _from_class(route: Route, first: Array, block: Block) -> RowStats:
    """Runs `route` on a range of classes that starts at `first`, with labels for the whole row."""
    label = None if block.label is None else block.label - first
    return counted_from(first, route(dataclasses.replace(block, label=label)))


def _as_a_whole(block: Block, merged: RowStats) -> RowStats:
    """Merged statistics, typed as if one back end had computed them for all of `block`."""
    _, row = vary_alike((block, jax.tree.map(lambda x: follow(x, block.values), merged)))
    row = row if block.label is None else row._replace(target=block.label)
    if row.target is None:
        return row
    # The block may itself be a shard, with the label in another.
    has_target = holds(dataclasses.replace(block, class_mask=None), row.target)
    return row.with_sums(row.sums._replace(has_target=has_target.astype(block.dtype)))


def _sealed(on_shard: Route, shards: Shards, vocab_axes: Axes) -> Route:
    """`on_shard` in a `shard_map`, with a `vmap` rule of its own.

    `custom_vmap` also hides it from `checkify`, which fails on a `shard_map` under `jax.set_mesh`.
    """
    mesh, layout = shards.mesh, shards.layout

    @custom_vmap
    def sealed(block: Block) -> RowStats:
        if not any(layout):
            return on_shard(block)
        assert block.row_mask is not None
        return jax.shard_map(
            on_shard,
            mesh=mesh,
            in_specs=(jax.tree.map(lambda x: spec_for(x, layout), block),),
            out_specs=spec_for(block.row_mask, layout),
            axis_names=set().union(*layout),
            check_vma=False,
        )(jax.tree.map(lambda x: place(x, layout, mesh), block))

    @sealed.def_vmap
    def rule(size: int, batched: list[Block], block: Block) -> Any:
        def with_mapped_axis(x: Array, is_mapped: bool) -> Array:
            return x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))

        block = jax.tree.map(with_mapped_axis, block, batched[0])
        # An Auto axis that was named for the rows may really split the mapped axis. So all Auto
        # axes but the vocabulary's are dropped from the layout, and left to the compiler.
        free = set(axes_of(mesh, AxisType.Auto)) - set(vocab_axes)
        mapped = shown_layout(block.values)[0]
        rest = (tuple(name for name in axes if name not in free) for axes in layout)
        result = _sealed(jax.vmap(on_shard), Shards(mesh, (mapped, *rest)), vocab_axes)(block)
        return result, jax.tree.map(lambda _: True, result)

    return sealed


def _padded(block: Block, count: int, mesh: AnyMesh) -> Block:
    """The block, padded until its number of classes is a multiple of `count`."""
    axis, shape = block.form.axis, block.values.shape
    if shape[axis] % count == 0:
        return block
    class_mask = block.class_mask
    if class_mask is None:
        class_mask = jnp.ones([size if i == axis else 1 for i, size in enumerate(shape)], bool)

    # Keep the per-class arrays replicated. If they were split, the compiler would split the
    # gradient of replicated logits too, and then gather it.
    tables = {"class_weights": block.class_weights, "class_mask": class_mask}
    tables = jax.tree.map(
        lambda x: constrain(x, {axis: ()}, mesh) if x.size == shape[axis] else x, tables
    )
    wide = {"values": block.values, "soft": block.soft, **tables}
    return dataclasses.replace(block, **jax.tree.map(lambda x: pad_to(x, axis, count), wide))
