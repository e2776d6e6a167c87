"""Ways to distribute logits [A, classes, B] over threads, as tiles of a few classes each.

A vector access must be aligned, and no access may leave the array. So the classes that *whole*
tiles cannot cover go in *edge* tiles, which overlap their neighbours. The sums leave the overlap
out, and the gradient is stored twice there. "Block" here means a thread block.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.hopper.common import THREADS
from jaxloss._backends.hopper.partials import Edge
from jaxloss._jax.mosaic import PART, block_index, load, store, strided, sync
from jaxloss._math.merge import Group

VECTOR_BYTES = 16
_LINE = 64  # Blocks start at a multiple of this many entries if they can, so on a cache line.


class Place(NamedTuple):
    """Where a block works: its index in the per-row arrays, and its classes."""

    rows: Any
    base: Any  # The first class of the whole tiles.
    edges: list[Edge]


@dataclasses.dataclass(frozen=True)
class RowLayout(Group):
    """The base class of the layouts. `shape` is that of the logits, and `tile` that of a tile."""

    shape: tuple[int, ...]
    dtype: np.dtype  # That of the logits, or of the soft labels if it is narrower.
    tile: tuple[int, ...]
    vector: int
    step: int  # Tiles loaded before the first of them is used.
    parts: int = 1  # Blocks that share a row.
    stashes: bool = False  # Whether whole tiles wait in shared memory for the second pass.
    copies: bool = False  # Whether the TMA copies them there, all at once, before the first pass.

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape in which the kernel addresses the logits."""
        return self.shape

    @property
    def width(self) -> int:
        """The classes in a tile."""
        return self.tile[-1]

    @property
    def whole_tiles(self) -> int:
        return self.shape[1] // self.width

    @property
    def steps(self) -> int:
        """The iterations of the loop over whole tiles. Up to `step` tiles are left over."""
        return max(self.whole_tiles - (not self.copies), 0) // self.step

    @property
    def layout(self) -> Any:
        return strided(self.tile, self.vector)

    @property
    def row_layout(self) -> Any:
        raise NotImplementedError

    @property
    def blocks(self) -> int:
        return -(-self.shape[0] // self.tile[0])

    @property
    def stash_shape(self) -> tuple[int, ...]:
        """Without a TMA copy, the left-over tiles wait in registers and need no room here."""
        count = self.whole_tiles if self.copies else self.steps * self.step
        return (count * self.tile[0], *self.tile[1:])

    def slot(self, stash: Any, index: Any) -> Any:
        return stash.at[pl.ds(index * self.tile[0], self.tile[0])]

    def whole(self, ref: Any, place: Place) -> Any:
        """The part of `ref` that the TMA copies into the stash."""
        return ref.at[place.rows]

    def scratch(self, dtype: np.dtype) -> Any:
        return None

    def place(self) -> Place:
        rows = pl.ds(_clamped(block_index(), self.tile[0], self.shape[0]), self.tile[0])
        classes, done = self.shape[1], self.whole_tiles * self.width
        return Place(rows, 0, [Edge(classes - self.width, done, classes)] if done < classes else [])

    def columns(self) -> Any:
        """Each entry's class, counted from the tile's first."""
        return plgpu.broadcasted_iota(jnp.int32, self.tile, len(self.tile) - 1, layout=self.layout)

    def across(self, reduce: Callable[..., Array], tree: Any) -> Any:
        """Reduces tiles to one value for each row."""
        return jax.tree.map(lambda x: reduce(x, -1), tree)

    def look_up(self, ref: Any, place: Place, column: Array) -> Array | None:
        """The row's entry in `column`, or None if it is cheaper to pick it up from the tiles."""
        return None

    def begin(self, ref: Any, place: Place, scratch: Any) -> None:
        """Called before the first `read`."""

    def end(self, ref: Any, place: Place, scratch: Any) -> None:
        """Called after the last `write`."""

    def view(self, ref: Any, place: Place, start: Any, scratch: Any, at_edge: bool) -> Any:
        return ref.at[place.rows, pl.ds(start, self.width)]

    def read(self, view: Any, scratch: Any, at_edge: bool) -> Array:
        return load(view, self.layout)

    def write(self, view: Any, x: Array, scratch: Any, at_edge: bool) -> None:
        store(view, x, self.layout)


def _clamped(index: Array, size: int, total: int) -> Array:
    return jnp.minimum(index * size, total - size)


class BlocksPerRow(RowLayout):
    """A block, or a cluster of blocks, for each long row of [rows, classes]."""

    row_layout = None

    @property
    def skewed(self) -> bool:
        """Whether rows can start at unaligned addresses. Edges then go through shared memory."""
        return self.shape[1] * self.dtype.itemsize % VECTOR_BYTES != 0

    @property
    def _share(self) -> int:
        """The classes of each block but the last, which takes the remainder too."""
        return self.shape[1] // self.parts // _LINE * _LINE if self.parts > 1 else self.shape[1]

    @property
    def whole_tiles(self) -> int:
        return (self._share - (_LINE - 1) * self.skewed) // self.width

    @property
    def blocks(self) -> int:
        return self.shape[0]

    def scratch(self, dtype: np.dtype) -> Any:
        return plgpu.SMEM(self.tile, dtype) if self.skewed else None

    def place(self) -> Place:
        row, classes, width = block_index(), self.shape[1], self.width
        part = lax.axis_index(PART) if self.parts > 1 else 0
        base = part * self._share
        longest = classes - (self.parts - 1) * self._share
        stop = base + jnp.where(part == self.parts - 1, longest, self._share)
        edges = []
        if self.skewed:
            # The distance to the next multiple of `_LINE`. It is computed modulo `_LINE`, because
            # the row's offset may not fit in 32 bits.
            skew = (row & (_LINE - 1)) * (-classes % _LINE) & (_LINE - 1)
            edges.append(Edge(base, base, base + skew))
            base += skew
        for done in range(self.whole_tiles * width, longest, width):
            first = base + done
            edges.append(Edge(jnp.minimum(first, stop - width), first, stop))
        return Place(row, base, edges)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (math.prod(self.shape),) if self.skewed else self.shape

    def view(self, ref: Any, place: Place, start: Any, scratch: Any, at_edge: bool) -> Any:
        return self._run(ref, place.rows, start, self.width, aligned=not at_edge)

    def whole(self, ref: Any, place: Place) -> Any:
        return self._run(ref, place.rows, place.base, self.whole_tiles * self.width, aligned=True)

    def look_up(self, ref: Any, place: Place, column: Array) -> Array:
        column = jnp.clip(column, 0, self.shape[1] - 1)
        return self._run(ref, place.rows, column, None, aligned=False)[...]

    def _run(self, ref: Any, row: Array, start: Any, size: int | None, aligned: bool) -> Any:
        if not self.skewed:
            return ref.at[row, pl.ds(start, size) if size else start]
        with jax.enable_x64(True):
            offset = jnp.int64(row) * self.shape[1] + jnp.int64(start)
            # The mask changes no value. It proves the alignment to the compiler, which loads
            # vectors only then.
            offset = offset & -_LINE if aligned else offset
            return ref.at[pl.ds(offset, size) if size else offset]

    def read(self, view: Any, scratch: Any, at_edge: bool) -> Array:
        if at_edge and self.skewed:
            entries = load(view, strided(self.tile))
            sync()
            scratch[...], view = entries, scratch
            sync()
        return load(view, self.layout)

    def write(self, view: Any, x: Array, scratch: Any, at_edge: bool) -> None:
        if not (at_edge and self.skewed):
            return super().write(view, x, scratch, at_edge)
        store(scratch, x, self.layout)
        sync()
        view[...] = load(scratch, strided(self.tile))


@dataclasses.dataclass(frozen=True)
class LanesPerRow(RowLayout):
    """Up to a warp for each row of [rows, classes], so that no reduction leaves the warp."""

    @functools.cached_property
    def layout(self) -> Any:
        rows, lanes = self.tile[0], THREADS // self.tile[0]
        # Dimensions count from the end of the tiled shape, which must have no unused ones.
        tiles: list[tuple[int, ...]] = [(rows, lanes * self.vector)]
        if lanes < 32:
            tiles.append((rows // 4, lanes * self.vector))
        if lanes > 1:
            tiles.append((self.vector,))
        warps, lane_dims = {1: (-4, (-2,)), 32: (-3, (-2,))}.get(lanes, (-5, (-3, -2)))
        return plgpu.Layout.TILED(plgpu.Tiling(tuple(tiles)), (warps,), lane_dims, -1)

    @property
    def row_layout(self) -> Any:
        return self.layout.reduce(1)

    @property
    def stash_shape(self) -> tuple[int, ...]:
        return (self.tile[0], self.shape[1]) if self.copies else super().stash_shape

    def slot(self, stash: Any, index: Any) -> Any:
        if self.copies:
            return stash.at[:, pl.ds(index * self.width, self.width)]
        return super().slot(stash, index)

    def spread(self, x: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, self.tile, (0,)), self.layout)


class ThreadPerRow(RowLayout):
    """A thread for each row, and a tile for each class, of [A, classes, B]."""

    width = 1

    @property
    def row_layout(self) -> Any:
        return self.layout

    @property
    def blocks(self) -> int:
        return self.shape[0] * -(-self.shape[2] // self.tile[0])

    def place(self) -> Place:
        each = np.int32(self.blocks // self.shape[0])
        start = _clamped(lax.rem(block_index(), each), self.tile[0], self.shape[2])
        return Place((lax.div(block_index(), each), pl.ds(start, self.tile[0])), 0, [])

    def columns(self) -> Any:
        return np.int32(0)

    def across(self, reduce: Callable[..., Array], tree: Any) -> Any:
        return tree

    def view(self, ref: Any, place: Place, start: Any, scratch: Any, at_edge: bool) -> Any:
        return ref.at[place.rows[0], start, place.rows[1]]


class ThreadPerShortRow(ThreadPerRow):
    """A thread for each row of [rows, classes]. A block stages all its rows in shared memory."""

    blocks = RowLayout.blocks
    place = RowLayout.place

    @property
    def layout(self) -> Any:
        return plgpu.Layout.TILED(plgpu.Tiling(((THREADS,), (32,), (1,))), (-3,), (-2,), -1)

    def scratch(self, dtype: np.dtype) -> Any:
        return plgpu.SMEM((self.tile[0], self.shape[1]), dtype)

    def _copy(self, source: Any, target: Any) -> None:
        most = VECTOR_BYTES // self.dtype.itemsize
        vector = math.gcd(math.prod(source.shape) // THREADS, math.prod(self.shape), most)
        target[...] = load(source, strided(source.shape, vector))

    def begin(self, ref: Any, place: Place, scratch: Any) -> None:
        self._copy(ref.at[place.rows], scratch)
        sync()

    def end(self, ref: Any, place: Place, scratch: Any) -> None:
        sync()
        self._copy(scratch, ref.at[place.rows])

    def view(self, ref: Any, place: Place, start: Any, scratch: Any, at_edge: bool) -> Any:
        return scratch.at[:, start]
