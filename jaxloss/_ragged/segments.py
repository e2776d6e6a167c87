"""Sums and maxima over segments that stay fast and accurate however long a segment is.

A plain `segment_sum` adds entries to their segment one at a time. A GPU then serialises the
updates of a long segment, and in float32 a million values of 0.1 add up to 100958. Here no
cell of a scatter receives more than a few hundred updates.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._checks import at_most
from jaxloss._math.numerics import leading
from jaxloss._ragged.parts import Part
from jaxloss._sharding.axes import Axes, shard_start

_BLOCK = 32  # Also the bits in a word of `_run_numbers`.
_SLOT = 64  # Entries for each slot of a long unsorted segment.
_SAMPLING = 16


class _Operation(NamedTuple):
    unit: float
    dense: Callable[..., Array]
    segment: Callable[..., Array]
    update: str
    collective: Callable[..., Array]


_SUM = _Operation(0, jnp.sum, jax.ops.segment_sum, "add", lax.psum)
_MAX = _Operation(-np.inf, jnp.max, jax.ops.segment_max, "max", lax.pmax)


class Slots(NamedTuple):
    """A first level of partial results, several for each long segment."""

    of_entry: Array
    segment: Array  # Of each slot, ascending.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    """Which of `count` segments each entry along axis 0 belongs to; id `count` is none.

    Sums and maxima take in the entries of all shards over `axes`.
    """

    ids: Array
    slots: Slots | None
    count: int = dataclasses.field(metadata={"static": True})
    axes: Axes = dataclasses.field(metadata={"static": True})

    def inside(self) -> Array:
        return self.ids < self.count

    def sum(self, x: Array) -> Array:
        return self._reduce(_SUM, x)

    def max(self, x: Array) -> Array:
        return self._reduce(_MAX, x)

    def spread(self, table: Array) -> Array:
        """Each entry's row of a table with one row for each segment; arbitrary outside them."""
        if self.count == 0:
            return jnp.zeros((*self.ids.shape, *table.shape[1:]), table.dtype)
        return _look_up(table, self.ids)

    def _reduce(self, operation: _Operation, x: Array) -> Array:
        if self.count == 0:
            table = x[:0]
        elif self.slots is None:
            table = _reduce_runs(operation, x, self.ids, self.count)
        else:
            partial = operation.segment(x, self.slots.of_entry, self.slots.segment.shape[0])
            table = _reduce_runs(operation, partial, self.slots.segment, self.count)
        return operation.collective(table, self.axes) if self.axes else table


def from_ids(ids: Array, count: int, part: Part, *, are_sorted: bool) -> Segments:
    """Segments from int32 ids in `[-1, count]`. The order affects speed and rounding only."""
    return _group(jnp.where(ids < 0, count, ids), count, part, are_sorted)


def from_offsets(offsets: Array, size: int, part: Part) -> Segments:
    """The spans between ascending offsets. Empty ones are dropped, which renumbers the rest."""
    count, first = offsets.shape[0] - 1, shard_start(size, part.axes)
    starts = jnp.where(offsets[:-1] < offsets[1:], offsets[:-1], -1)
    position = first + jnp.arange(size, dtype=jnp.int32)
    inside = (position >= offsets[0]) & (position < offsets[-1])
    ids = _run_numbers(starts - first, size)
    if part.axes:
        ids += ((starts >= 0) & (starts < first)).sum(dtype=jnp.int32)
    return _group(jnp.where(inside, ids, count), count, part, are_sorted=True)


def _group(ids: Array, count: int, part: Part, are_sorted: bool) -> Segments:
    # The compiler would gather split entries to cut them into blocks. Slots need no cut.
    size = at_most(ids.shape[0])
    dealt = count != 0 and (size >= _BLOCK if part.hidden else not are_sorted and size > _SLOT)
    return Segments(ids, _make_slots(ids, count) if dealt else None, count, part.axes)


def _look_up(table: Array, ids: Array) -> Array:
    return table.at[ids].get(mode="clip", wrap_negative_indices=False)


def as_bits(positions: Array, width: int, count: int) -> Array:
    """`count` words of `width` bits, set at the distinct `positions` that lie within them."""
    bits = np.uint32(1) << (positions % width).astype(jnp.uint32)
    return jax.ops.segment_sum(bits, positions // width, count)


def _run_numbers(starts: Array, size: int) -> Array:
    """For each position, the rank of the last of the distinct `starts` at or before it.

    The starts become one bit each, so the running count is a short scan over words and a
    population count, which XLA fuses into its consumers. Negative starts are skipped.
    """
    words = as_bits(starts, _BLOCK, (size + _BLOCK - 1) // _BLOCK)
    counts = lax.population_count(words).astype(jnp.int32)
    before = jnp.cumsum(counts, dtype=jnp.int32) - counts
    word, bit = divmod(jnp.arange(size, dtype=jnp.uint32), np.uint32(_BLOCK))
    within = lax.population_count(_look_up(words, word) << (np.uint32(_BLOCK - 1) - bit))
    return _look_up(before, word) + within.astype(jnp.int32) - 1


def _reduce_runs(operation: _Operation, x: Array, ids: Array, count: int) -> Array:
    """Reduces by segment, in a tree wherever equal ids lie together.

    In each block, the entries with the block's first id are reduced densely and go up a level
    as one entry. Only the others are scattered: with sorted ids, under a block's worth for
    each segment and level.
    """
    table, most = None, at_most(x.shape[0])
    while True:
        count_of_blocks, most = x.shape[0] // _BLOCK, most // _BLOCK
        whole = count_of_blocks * _BLOCK if most else 0
        direct = lax.slice_in_dim(ids, whole, None)
        if most:
            block_ids = lax.slice_in_dim(ids, 0, whole).reshape(count_of_blocks, _BLOCK)
            joins = block_ids == block_ids[:, :1]
            direct = jnp.concatenate([jnp.where(joins, count, block_ids).reshape(whole), direct])
        if table is None:
            table = operation.segment(x, direct, count)
        else:
            table = getattr(table.at[direct], operation.update)(x, mode="drop")
        if not most:
            return table
        blocks = lax.slice_in_dim(x, 0, whole).reshape(count_of_blocks, _BLOCK, *x.shape[1:])
        blocks = jnp.where(leading(joins, blocks.ndim), blocks, operation.unit)
        x, ids = operation.dense(blocks, axis=1).astype(x.dtype), block_ids[:, 0]


def _scatter_over(position: Array, choices: Array | int) -> Array:
    """A number below `choices` for each position, evenly spread under any regular stride."""
    hashed = position.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    hashed = (hashed ^ (hashed >> 15)) * np.uint32(0x9E3779B9)
    fraction = (hashed >> 8).astype(jnp.float32) * 2.0**-24
    choice = (fraction * jnp.asarray(choices, jnp.float32)).astype(jnp.int32)
    return jnp.minimum(choice, choices - 1)


def _make_slots(ids: Array, count: int) -> Slots:
    """Deals each segment's entries over a number of slots in proportion to its length.

    The lengths are estimated from a sample: counting a hub in full would be the very
    contention that the slots avoid.
    """
    size = ids.shape[0]
    stride = jnp.arange(size // _SAMPLING, dtype=jnp.int32)
    sample = _look_up(ids, stride * _SAMPLING + _scatter_over(stride, _SAMPLING))
    slots = 1 + _reduce_runs(_SUM, jnp.ones_like(sample), sample, count) // (_SLOT // _SAMPLING)
    first = jnp.cumsum(slots, dtype=jnp.int32) - slots
    total = count + size // _SLOT
    position = jnp.arange(size, dtype=jnp.int32)
    of_entry = _look_up(first, ids) + _scatter_over(position, _look_up(slots, ids))
    return Slots(jnp.where(ids < count, of_entry, total), _run_numbers(first, total))
