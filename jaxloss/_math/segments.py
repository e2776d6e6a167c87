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
from jaxloss._jax.mapped import AxisSizes, vmap_axis_sizes
from jaxloss._math.numerics import leading
from jaxloss._sharding.axes import Axes, Part, shard_start

_BLOCK = 32  # The fan-in of the tree in `_reduce_runs`, and the bits per word in `_run_numbers`.
_SLOT = 64  # A long unsorted segment gets one slot for about this many entries.
# Up to this many segments and entries, `_copy_segments` is cheaper than `_make_slots`.
_FEW_SEGMENTS, _FEW_ENTRIES = 512, 2**18
_SAMPLING = 16  # Segment lengths are estimated from one in this many entries.


class _Operation(NamedTuple):
    unit: float
    dense: Callable[..., Array]
    segment: Callable[..., Array]
    update: str
    collective: Callable[..., Array]


_SUM = _Operation(0, jnp.sum, jax.ops.segment_sum, "add", lax.psum)
_MAX = _Operation(-np.inf, jnp.max, jax.ops.segment_max, "max", lax.pmax)


class Tuning(NamedTuple):
    """The choices that suit a compiler. They affect speed and rounding only."""

    # An identity for integers that several steps read, which may keep them from being recomputed.
    store: Callable[[Array], Array] = lambda x: x
    whole_blocks: bool = False  # See `_reduce_runs`.
    sums_apart: bool = False  # See `Segments.sums`.


_UNTUNED = Tuning()


class Slots(NamedTuple):
    """Intermediate accumulators. A long segment has several, which share its scatter updates."""

    of_entry: Array  # The slot of each entry.
    segment: Array | None  # That of each slot, ascending, or None for whole copies of the table.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    """Which of `count` segments each entry along axis 0 belongs to; id `count` means none.

    Sums and maxima include the entries of all shards over `axes`. Their tables have one more row,
    at `count`, for a segment that is always empty. So `spread` needs no select for the entries in
    none, which would keep a CPU from vectorising.
    """

    ids: Array
    slots: Slots | None
    count: int = dataclasses.field(metadata={"static": True})
    axes: Axes = dataclasses.field(metadata={"static": True})
    vmap_sizes: AxisSizes = dataclasses.field(metadata={"static": True})  # For `with_axes_bound`.
    tuning: Tuning = dataclasses.field(metadata={"static": True})

    def inside(self) -> Array:
        return self.ids < self.count

    def sum(self, x: Array) -> Array:
        return self._reduce(_SUM, x)

    def sums(self, *arrays: Array) -> list[Array]:
        """The sums of several arrays of one shape, in one scatter and one collective.

        Tables of a few segments stay in a cache, so there the tuning may prefer a scatter for each.
        """
        few = self.slots is not None and self.slots.segment is None
        if few and self.tuning.sums_apart and not self.axes:
            return [self.sum(x) for x in arrays]
        table = self.sum(jnp.stack(arrays, -1))
        return [table[..., i] for i in range(len(arrays))]

    def max(self, x: Array) -> Array:
        return self._reduce(_MAX, x)

    def outside(self, table: Array, value: float) -> Array:
        """`table` with `value` for the entries in no segment.

        A CPU would repeat a select for each entry that looks the table up, but stores an update.
        """
        return lax.dynamic_update_index_in_dim(table, jnp.full_like(table[0], value), self.count, 0)

    def spread(self, table: Array) -> Array:
        """Gives each entry its segment's row of `table`."""
        return _look_up(table, self.ids)

    def _reduce(self, operation: _Operation, x: Array) -> Array:
        rows, slots = self.count + 1, self.slots
        if slots is None:
            ids = jnp.where(self.inside(), self.ids, rows)
            table = _reduce_runs(operation, x, ids, rows, self.tuning.whole_blocks)
        elif slots.segment is None:
            copies = _count_copies(x.shape[0])
            partial = operation.segment(x, slots.of_entry, copies * rows)
            table = operation.dense(partial.reshape(copies, rows, *x.shape[1:]), 0).astype(x.dtype)
        else:
            partial = operation.segment(x, slots.of_entry, slots.segment.shape[0])
            table = _reduce_runs(operation, partial, slots.segment, rows)
        return operation.collective(table, self.axes) if self.axes else table


def from_ids(
    ids: Array, count: int, part: Part, tuning: Tuning = _UNTUNED, *, are_sorted: bool
) -> Segments:
    """Segments from int32 ids in `[-1, count]`. The order affects speed and rounding only."""
    return _group(jnp.where(ids < 0, count, ids), count, part, tuning, are_sorted)


def from_offsets(offsets: Array, size: int, part: Part, tuning: Tuning = _UNTUNED) -> Segments:
    """The spans between ascending offsets. Empty ones are dropped, which renumbers the rest."""
    count, first = offsets.shape[0] - 1, shard_start(size, part.axes)
    starts = jnp.where(offsets[:-1] < offsets[1:], offsets[:-1], -1)
    ids = _run_numbers(starts - first, size, tuning.store)
    position = first + jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
    inside = (position >= offsets[0]) & (position < offsets[-1])
    if part.axes:
        ids += ((starts >= 0) & (starts < first)).sum(dtype=jnp.int32)
    ids = lax.slice_in_dim(tuning.store(jnp.where(inside, ids, count)).ravel(), 0, size)
    return _group(ids, count, part, tuning, are_sorted=True)


def _group(ids: Array, count: int, part: Part, tuning: Tuning, are_sorted: bool) -> Segments:
    # To cut entries that it has sharded into blocks, the compiler would gather them. Slots avoid
    # that, so such entries use slots even if they are sorted.
    size = at_most(ids.shape[0])
    dealt = count != 0 and (size >= _BLOCK if part.hidden else not are_sorted and size > _SLOT)
    few = isinstance(ids.shape[0], int) and isinstance(count, int) and not part.hidden
    make = (
        _copy_segments if few and count <= _FEW_SEGMENTS and size <= _FEW_ENTRIES else _make_slots
    )
    slots = make(ids, count) if dealt else None
    return Segments(ids, slots, count, part.axes, vmap_axis_sizes(part.axes), tuning)


def _look_up(table: Array, ids: Array) -> Array:
    return table.at[ids].get(mode="clip", wrap_negative_indices=False)


def as_bits(positions: Array, width: int, count: int) -> Array:
    """`count` words of `width` bits, set at the distinct `positions` that lie within them."""
    bits = np.uint32(1) << (positions % width).astype(jnp.uint32)
    return jax.ops.segment_sum(bits, positions // width, count)


def _run_numbers(
    starts: Array, size: int, store: Callable[[Array], Array] = _UNTUNED.store
) -> Array:
    """For each position, the rank of the last of the distinct `starts` at or before it.

    The starts become one bit each, so the running count is a short scan over words and a
    population count, which XLA fuses into its consumers. Negative starts are skipped. The result
    has a row of positions for each word, so it may run past `size`.
    """
    words = as_bits(starts, _BLOCK, (size + _BLOCK - 1) // _BLOCK)
    counts = lax.population_count(words).astype(jnp.int32)
    before = store(jnp.cumsum(counts, dtype=jnp.int32) - counts)
    later = np.uint32(_BLOCK - 1) - lax.broadcasted_iota(jnp.uint32, (1, _BLOCK), 1)
    within = lax.population_count(words[:, None] << later).astype(jnp.int32)
    return before[:, None] + within - 1


def _reduce_runs(
    operation: _Operation, x: Array, ids: Array, count: int, whole_blocks: bool = False
) -> Array:
    """Reduces by segment, using a tree reduction wherever equal ids are adjacent.

    In each block of `_BLOCK` entries, those with the block's first id are reduced densely and
    become one entry of the next level. Only the others are scattered. With sorted ids, that is
    fewer than `_BLOCK` for each segment and level.

    With `whole_blocks`, a block that has several ids is scattered entirely. That is up to twice as
    many entries, but the dense reduction reads `x` as it is, with no select.
    """
    table, most = None, at_most(x.shape[0])
    while True:
        count_of_blocks, most = x.shape[0] // _BLOCK, most // _BLOCK
        whole = count_of_blocks * _BLOCK if most else 0
        direct = lax.slice_in_dim(ids, whole, None)
        if most:
            block_ids = lax.slice_in_dim(ids, 0, whole).reshape(count_of_blocks, _BLOCK)
            joins = block_ids == block_ids[:, :1]
            joins = joins.all(1, keepdims=True) if whole_blocks else joins
            direct = jnp.concatenate([jnp.where(joins, count, block_ids).reshape(whole), direct])
        if table is None:
            table = operation.segment(x, direct, count)
        else:
            table = getattr(table.at[direct], operation.update)(x, mode="drop")
        if not most:
            return table
        blocks = lax.slice_in_dim(x, 0, whole).reshape(count_of_blocks, _BLOCK, *x.shape[1:])
        if whole_blocks:
            ids = jnp.where(joins, block_ids[:, :1], count)[:, 0]
        else:
            ids = block_ids[:, 0]
            blocks = jnp.where(leading(joins, blocks.ndim), blocks, operation.unit)
        x = operation.dense(blocks, axis=1).astype(x.dtype)


def _scatter_over(position: Array, choices: Array | int) -> Array:
    """Hashes each position to a number below `choices`, evenly for positions at any stride."""
    # The multiplier is 2**32 divided by the golden ratio, as in Fibonacci hashing.
    hashed = position.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    hashed = (hashed ^ (hashed >> 15)) * np.uint32(0x9E3779B9)
    fraction = (hashed >> 8).astype(jnp.float32) * 2.0**-24
    choice = (fraction * jnp.asarray(choices, jnp.float32)).astype(jnp.int32)
    return jnp.minimum(choice, choices - 1)


def _count_copies(size: int) -> int:
    """No slot then gets over `_FEW_SEGMENTS` entries, and there are at most about `size` slots."""
    return -(-size // _FEW_SEGMENTS)


def _copy_segments(ids: Array, count: int) -> Slots:
    """Gives every segment as many slots as the longest could need, which takes no estimate."""
    copies, rows = _count_copies(ids.shape[0]), count + 1
    copy = jnp.arange(ids.shape[0], dtype=jnp.uint32) % np.uint32(copies)
    return Slots(jnp.where(ids < count, copy.astype(jnp.int32) * rows + ids, copies * rows), None)


def _make_slots(ids: Array, count: int) -> Slots:
    """Distributes each segment's entries over a number of slots proportional to its length.

    The lengths are estimated from a sample, because counting every entry of a huge segment would
    cause the contention that the slots avoid.
    """
    size = ids.shape[0]
    stride = jnp.arange(size // _SAMPLING, dtype=jnp.int32)
    sample = _look_up(ids, stride * _SAMPLING + _scatter_over(stride, _SAMPLING))
    slots = 1 + _reduce_runs(_SUM, jnp.ones_like(sample), sample, count) // (_SLOT // _SAMPLING)
    first = jnp.cumsum(slots, dtype=jnp.int32) - slots
    total = count + size // _SLOT
    position = jnp.arange(size, dtype=jnp.int32)
    of_entry = _look_up(first, ids) + _scatter_over(position, _look_up(slots, ids))
    segment = lax.slice_in_dim(_run_numbers(first, total).ravel(), 0, total)
    return Slots(jnp.where(ids < count, of_entry, total), segment)
