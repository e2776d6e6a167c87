"""Three ways to deal logits [A, classes, B] over the threads, as tiles of a few classes each.

A vector access must be aligned, and no access may leave the array. So the tiles that do not fit
overlap their neighbours: the sums leave the overlap out, and the gradient is stored twice there.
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

from jaxloss._kernels.mosaic.launch import PART, block_index, load, store, strided, sync

THREADS = 128
_VECTOR_BYTES = 16
_LINE = 64  # Entries. Blocks start on a whole cache line if they can.
TUNE: dict[str, Any] = {}


class Edge(NamedTuple):
    """A tile at `start`, of which only the classes from `first` up to `stop` count."""

    start: Any
    first: Any
    stop: Any


class Place(NamedTuple):
    """Where a block works: its index in the per-row arrays, and its classes."""

    rows: Any
    base: Any  # The first class of the whole tiles.
    edges: list[Edge]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """What the three ways share. `shape` is that of the logits, and `tile` that of a tile."""

    shape: tuple[int, ...]
    dtype: np.dtype
    tile: tuple[int, ...]
    vector: int
    step: int  # Tiles loaded before the first of them is used.
    parts: int = 1  # Blocks that share a row.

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
        """The turns of the loop over whole tiles, which leaves up to a step of them over."""
        return max(self.whole_tiles - 1, 0) // self.step

    @property
    def layout(self) -> Any:
        return strided(self.tile, self.vector)

    @property
    def row_layout(self) -> Any:
        raise NotImplementedError

    @property
    def blocks(self) -> int:
        return -(-self.shape[0] // self.tile[0])

    def scratch(self) -> Any:
        return None

    def place(self) -> Place:
        rows = pl.ds(_clamped(block_index(), self.tile[0], self.shape[0]), self.tile[0])
        classes, done = self.shape[1], self.whole_tiles * self.width
        return Place(rows, 0, [Edge(classes - self.width, done, classes)] if done < classes else [])

    def columns(self) -> Any:
        """Each entry's class, less the tile's first."""
        return plgpu.broadcasted_iota(jnp.int32, self.tile, len(self.tile) - 1, layout=self.layout)

    def across(self, reduce: Callable[..., Array], x: Array) -> Array:
        """Reduces a tile to one value for each row."""
        return reduce(x, -1)

    def spread(self, x: Array) -> Array:
        """A value for each row, for use with a tile."""
        return x

    def begin(self, ref: Any, place: Place, scratch: Any) -> None:
        """Comes before the first `read`."""

    def end(self, ref: Any, place: Place, scratch: Any) -> None:
        """Comes after the last `write`."""

    def view(self, ref: Any, place: Place, start: Any, scratch: Any, at_edge: bool) -> Any:
        return ref.at[place.rows, pl.ds(start, self.width)]

    def read(self, view: Any, scratch: Any, at_edge: bool) -> Array:
        return plgpu.load(view, layout=self.layout, optimized=False)

    def write(self, view: Any, x: Array, scratch: Any, at_edge: bool) -> None:
        if at_edge:
            sync()  # The overlap is written in a fixed order.
        store(view, x, self.layout)


def _clamped(index: Array, size: int, total: int) -> Array:
    return jnp.minimum(index * size, total - size)


class BlocksPerRow(Tiling):
    """A block, or a cluster of blocks, for each long row of [rows, classes]."""

    row_layout = None

    @property
    def skewed(self) -> bool:
        """Whether rows start between vectors. Edges then pass through shared memory."""
        return self.shape[1] % self.vector != 0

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

    def scratch(self) -> Any:
        return plgpu.SMEM(self.tile, self.dtype) if self.skewed else None

    def place(self) -> Place:
        row, classes, width = block_index(), self.shape[1], self.width
        part = lax.axis_index(PART) if self.parts > 1 else 0
        base = part * self._share
        longest = classes - (self.parts - 1) * self._share
        stop = base + jnp.where(part == self.parts - 1, longest, self._share)
        edges = []
        if self.skewed:
            # The offset of the row itself may not fit in 32 bits.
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
        if not self.skewed:
            return super().view(ref, place, start, scratch, at_edge)
        with jax.enable_x64(True):
            offset = jnp.int64(place.rows) * self.shape[1] + jnp.int64(start)
            # The mask changes nothing, but the compiler loads vectors only on such a proof.
            return ref.at[pl.ds(offset if at_edge else offset & -_LINE, self.width)]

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
        super().write(scratch, x, None, at_edge)
        sync()
        view[...] = load(scratch, strided(self.tile))


@dataclasses.dataclass(frozen=True)
class LanesPerRow(Tiling):
    """Up to a warp for each row of [rows, classes], so that no reduction leaves the warp."""

    @functools.cached_property
    def layout(self) -> Any:
        rows, lanes = self.tile[0], THREADS // self.tile[0]
        # The dimensions count from the end of the tiled shape, which must have none to spare.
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

    def spread(self, x: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, self.tile, (0,)), self.layout)


class ThreadPerRow(Tiling):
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

    def across(self, reduce: Callable[..., Array], x: Array) -> Array:
        return x

    def view(self, ref: Any, place: Place, start: Any, scratch: Any, at_edge: bool) -> Any:
        return ref.at[place.rows[0], start, place.rows[1]]


class ThreadPerShortRow(ThreadPerRow):
    """The same for [rows, classes], where a block's rows pass through shared memory in one piece."""

    blocks = Tiling.blocks
    place = Tiling.place

    @property
    def layout(self) -> Any:
        return plgpu.Layout.TILED(plgpu.Tiling(((THREADS,), (32,), (1,))), (-3,), (-2,), -1)

    def scratch(self) -> Any:
        return plgpu.SMEM((self.tile[0], self.shape[1]), self.dtype)

    def _copy(self, source: Any, target: Any) -> None:
        most = _VECTOR_BYTES // self.dtype.itemsize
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


def _power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << (n - 1).bit_length()


def choose(outer: int, classes: int, inner: int, dtype: np.dtype) -> Tiling:
    """The tiling for logits whose `inner` size is 1, or at least `THREADS`."""
    most = _VECTOR_BYTES // dtype.itemsize
    if inner > 1:
        vector = math.gcd(inner, TUNE.get("vec", 2), _power_of_two(inner // THREADS + 1) // 2)
        return ThreadPerRow((outer, classes, inner), dtype, (THREADS * vector,), vector, TUNE.get("step", 20))

    vector = math.gcd(classes, most)
    if classes > TUNE.get("wide", 2048):
        parts = min(_power_of_two(-(-classes * dtype.itemsize // (TUNE.get("kb", 64) * 1024))), TUNE.get("parts", 16))
        return BlocksPerRow((outer, classes), dtype, (THREADS * most,), TUNE.get("vec", most), TUNE.get("step", 8), parts)
    if classes <= 32 and vector < most:
        rows = TUNE.get("rows", 256)
        return ThreadPerShortRow((max(outer, rows), classes), dtype, (rows,), 1, 32)

    lanes = max(_power_of_two(-(-classes // TUNE.get("each", 64))), 4 * most // vector)
    lanes = min(lanes, 32, _power_of_two(classes // vector + 1) // 2)
    width = min(lanes * most, _power_of_two(classes // 4 + 1) // 2)
    rows = THREADS // lanes
    tile = (rows, max(width, lanes * vector))
    return LanesPerRow((max(outer, rows), classes), dtype, tile, vector, 8)
