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

from jaxloss._backends.base import max_auto_shards
from jaxloss._math.merge import Devices, as_a_whole, from_class, merge
from jaxloss._math.stats import Block, Measure, RowStats
from jaxloss._sharding.axes import Axes, shard_start
from jaxloss._sharding.layout import (
    AnyMesh,
    Parts,
    Shards,
    axes_of,
    constrain,
    count_shards,
    explicit_spec,
    mesh_of,
    pad_to,
    place,
    spec_for,
)


def shown_shards(block: Block) -> Shards | None:
    """The sharding in the block's type, if it splits the classes and XLA can add no other split."""
    mesh, layout = mesh_of(block.values), explicit_spec(block.values)
    return Shards(mesh, layout) if layout[block.form.axis] and max_auto_shards(mesh) == 1 else None


def split_classes(x: Array, axis: int, shards: Shards) -> Array:
    """Shards the classes of `x`, if they divide evenly. The rows keep their sharding."""
    mesh, vocab_axes, shown = shards.mesh, shards.layout[axis], explicit_spec(x)
    if not vocab_axes or x.size == 0 or x.shape[axis] % count_shards(mesh, vocab_axes):
        return x
    if set(vocab_axes) <= set(axes_of(mesh, AxisType.Auto)):
        return constrain(x, {axis: vocab_axes}, mesh)
    return place(x, (*shown[:axis], vocab_axes, *shown[axis + 1 :]), mesh)


def count_parts(x: Array, axis: int, shards: Shards | None = None) -> Parts:
    """A number of equal ranges of classes that no sharding can cut, or None. See `Parts`."""
    shards = shards or Shards(mesh_of(x), explicit_spec(x))
    auto = axes_of(shards.mesh, AxisType.Auto)
    spoken_for = tuple(name for axes in shards.layout for name in axes if name in auto)
    count = max_auto_shards(shards.mesh) // count_shards(shards.mesh, spoken_for)
    count *= count_shards(shards.mesh, shards.layout[axis])
    # JAX refuses look-ups along an Explicit axis even if it has one shard.
    return None if x.shape[axis] % count or (count == 1 and explicit_spec(x)[axis]) else count


def measure(measure_block: Measure, shards: Shards, block: Block) -> RowStats:
    """Runs `measure_block` on each shard of a block with no gradient, and merges the results."""
    vocab_axes = shards.layout[block.form.axis]
    padded = _padded(block, count_shards(shards.mesh, vocab_axes), shards.mesh)
    result = _sealed(functools.partial(_on_shard, measure_block, vocab_axes), shards, vocab_axes)(
        padded
    )
    return as_a_whole(block, result)


def _on_shard(measure_block: Measure, axes: Axes, block: Block) -> RowStats:
    row = from_class(measure_block, shard_start(block.values.shape[block.form.axis], axes), block)
    return merge(Devices(axes), [row], block.scale, block.form.needs_tanh_tie_fix)


def _sealed(on_shard: Measure, shards: Shards, vocab_axes: Axes) -> Measure:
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
        mapped = explicit_spec(block.values)[0]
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
