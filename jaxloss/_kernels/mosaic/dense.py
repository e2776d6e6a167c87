"""The statistics of rows of logits in one read, and their gradient from the same read.

Each thread sums its own entries about its own running maximum, and keeps them on chip. The
threads and blocks of a row then merge their sums, and each differentiates the row's loss.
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

from jaxloss._core import block as blocks
from jaxloss._core.block import Block, Form, Peak, Sums, keep
from jaxloss._core.gpu import gradient
from jaxloss._core.layout import pad_to
from jaxloss._kernels.mosaic import tilings
from jaxloss._kernels.mosaic.inline import inlined
from jaxloss._kernels.mosaic.launch import PART, is_interpreted, launch, store, sync
from jaxloss._kernels.mosaic.tilings import THREADS, TUNE, Edge, Place, Tiling
from jaxloss._kernels.rows import Found, Pull, RowInputs

_NO_COLUMN = np.int32(2**30)


class _Partial(NamedTuple):
    """What is known of a row from some of its classes."""

    shift: Array
    sums: Sums
    pivot_logit: Array  # 0 if the pivot is not among them.
    peak: Peak | None


class _Tile(NamedTuple):
    values: Array
    start: Any
    edge: Edge | None = None


class _Scratch(NamedTuple):
    tiling: Any
    stash: Any  # The whole tiles, between the two passes.
    mailbox: Any  # This block's `_Partial`, for the others of its cluster.
    barriers: Any


def run(form: Form, pull: Pull | None, wanted: Found, values: Array, rows: RowInputs) -> Found:
    """The `wanted` results for logits whose classes lie on `form.axis`."""
    axis, shape = form.axis, values.shape
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    row_shape = (*shape[:axis], 1, *shape[axis + 1 :])
    if 1 < inner < THREADS:

        def swap(x: Array) -> Array:
            return jnp.swapaxes(x, axis, -1) if x.ndim else x

        form = dataclasses.replace(form, axis=values.ndim - 1)
        return jax.tree.map(swap, run(form, pull, wanted, *jax.tree.map(swap, (values, rows))))

    tiling = tilings.choose(outer, shape[axis], inner, values.dtype)
    flat_rows = (tiling.shape[0], *tiling.shape[2:])

    def flatten(x: Array, *dimensions: int) -> Array:
        """Only an array with fewer rows than one block takes is padded."""
        x = x.astype(jnp.int8) if x.dtype == bool else x
        return pad_to(x.reshape(outer, *dimensions), 0, tiling.shape[0]) if x.ndim else x

    types = jax.tree.map(lambda x: x.dtype, rows)
    operands = (
        flatten(values, *tiling.shape[1:]).reshape(tiling.stored_shape),
        jax.tree.map(lambda x: flatten(x, *flat_rows[1:]), rows),
    )
    results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(flat_rows, x.dtype), wanted)
    if wanted.gradient is not None:
        results = results._replace(gradient=jax.ShapeDtypeStruct(tiling.stored_shape, values.dtype))
    # JAX's interpreter has no shared memory between blocks, so it gets global memory.
    spare = tiling.parts > 1 and is_interpreted()
    mailboxes = jax.ShapeDtypeStruct((outer, tiling.parts, 8), jnp.float32) if spare else None

    found, _ = launch(
        functools.partial(_body, tiling, form, pull, types),
        operands,
        (results, mailboxes),
        _scratch(tiling, wanted.gradient is not None),
        name="cross_entropy_" + ("sums" if wanted.gradient is None else "sums_and_gradient"),
        blocks=tiling.blocks,
        parts=tiling.parts,
        approximate=True,
    )
    per_row = jax.tree.map(lambda x: x[:outer].reshape(row_shape), found._replace(gradient=None))
    if found.gradient is None:
        return per_row
    return per_row._replace(gradient=found.gradient.reshape(tiling.shape)[:outer].reshape(shape))


def _scratch(tiling: Tiling, second_pass: bool) -> _Scratch:
    stash = mailbox = barriers = None
    shape = (tiling.steps * tiling.step, *tiling.tile)
    if second_pass and 0 < math.prod(shape) * tiling.dtype.itemsize <= TUNE.get("stash", 220) * 1024:
        stash = plgpu.SMEM(shape, tiling.dtype)
    if tiling.parts > 1:
        mailbox = plgpu.SMEM((8,), jnp.float32)
        barriers = tuple(plgpu.ClusterBarrier(collective_axes=(PART,)) for _ in range(2))
    return _Scratch(tiling.scratch(), stash, mailbox, barriers)


def _body(
    tiling: Tiling,
    form: Form,
    pull: Pull | None,
    types: RowInputs,
    operands: tuple[Any, RowInputs],
    results: tuple[Found, Any],
    scratch: _Scratch,
) -> None:
    place, (logits, row_refs), (out, mailboxes) = tiling.place(), operands, results

    def of_row(ref: Any, dtype: np.dtype) -> Array:
        x = ref
        if ref.shape:
            x = plgpu.load(ref.at[place.rows], layout=tiling.row_layout, optimized=False)
        return x.astype(jnp.int32) != 0 if dtype == bool else x

    def spread(tree: Any) -> Any:
        return jax.tree.map(lambda x: tiling.spread(x) if jnp.ndim(x) else x, tree)

    def read(start: Any, at_edge: bool = False) -> Array:
        view = tiling.view(logits, place, start, scratch.tiling, at_edge)
        return tiling.read(view, scratch.tiling, at_edge)

    rows = jax.tree.map(of_row, row_refs, types)
    column, facts = tiling.columns(), spread(rows._replace(live=None, others=None))
    steps, step, width = tiling.steps, tiling.step, tiling.width

    def tiles_of(index: Any, stashed: bool) -> list[_Tile]:
        starts = [place.base + (index * step + i) * width for i in range(step)]
        if stashed:
            views = (scratch.stash.at[index * step + i] for i in range(step))
            return [_Tile(tiling.read(v, None, False), s) for v, s in zip(views, starts, strict=True)]
        return [_Tile(read(start), start) for start in starts]

    def first_pass(index: Array, partial: _Partial) -> _Partial:
        tiles = tiles_of(index, stashed=False)
        for i, tile in enumerate(tiles if scratch.stash is not None else ()):
            scratch.stash[index * step + i] = tile.values  # No other thread reads it.
        return absorb(partial, tiles, column, facts)

    absorb = inlined(functools.partial(_absorb, form))
    tiling.begin(logits, place, scratch.tiling)
    partial = jax.tree.map(
        lambda x: plgpu.layout_cast(jnp.full(tiling.tile, x), tiling.layout), _nothing(form)
    )
    if steps:
        partial = lax.fori_loop(0, steps, first_pass, partial)
    # The last tiles stay in registers.
    starts = [place.base + i * width for i in range(steps * step, tiling.whole_tiles)]
    last = [_Tile(read(start), start) for start in starts]
    last += [_Tile(read(edge.start, at_edge=True), edge.start, edge) for edge in place.edges]
    if last:
        partial = absorb(partial, last, column, facts)

    row = _merge_threads(tiling, partial, facts.scale, spread)
    if tiling.parts > 1:
        row = _merge_blocks(row, rows.scale, tiling.parts, scratch, mailboxes, place)
    gap = inlined(lambda row: blocks.score(row.pivot_logit, form) - row.shift)(row)
    found = Found(row.shift, row.sums._replace(gap=gap), row.peak, None)

    @pl.when(tiling.parts == 1 or lax.axis_index(PART) == 0)
    def _() -> None:
        for ref, x in zip(*map(_with_blanks, (out, found)), strict=True):
            if ref is not None and x is not None:
                store(ref.at[place.rows], x, tiling.row_layout)

    if out.gradient is not None:
        assert pull is not None
        slopes = spread(inlined(functools.partial(_slopes, form, pull))(found, rows))
        differentiate = inlined(functools.partial(_gradient, form))

        def write(tiles: list[_Tile]) -> None:
            for tile in tiles:
                view = tiling.view(out.gradient, place, tile.start, scratch.tiling, tile.edge is not None)
                result = differentiate(tile._replace(edge=None), column, facts, slopes)
                tiling.write(view, result, scratch.tiling, tile.edge is not None)

        # Or the compiler keeps every widened entry and every comparison of the first pass.
        kept, facts = [tile.values for tile in last], lax.optimization_barrier(facts)
        kept = lax.optimization_barrier(kept) if tiling.vector > 1 else kept
        write([tile._replace(values=x) for tile, x in zip(last, kept, strict=True)])
        if steps:
            stashed = scratch.stash is not None
            pl.loop(0, steps)(lambda index: write(tiles_of(steps - 1 - index, stashed)))
        tiling.end(out.gradient, place, scratch.tiling)
    if tiling.parts > 1:
        plgpu.barrier_wait(scratch.barriers[1])  # The mailbox must outlive its readers.


def _with_blanks(found: Found) -> list[Any]:
    return [found.shift, *found.sums, *(found.peak or (None, None))]


def _nothing(form: Form) -> _Partial:
    zero = np.float32(0)
    sums = Sums(zero, spread=zero, span=zero) if form.spread else Sums(zero)
    peak = Peak._make((np.float32(-np.inf), np.int32(0))) if form.peaks else None
    return _Partial._make((np.finfo(np.float32).min, sums, zero, peak))


def _as_block(form: Form, tile: _Tile, column: Array, facts: RowInputs) -> Block:
    """The tile as a block of its own, whose columns count from 0."""
    real = None if facts.classes is None else column < facts.classes - tile.start
    if tile.edge is not None:
        inside = (column >= tile.edge.first - tile.start) & (column < tile.edge.stop - tile.start)
        real = inside if real is None else real & inside
    return Block(tile.values, facts.label - tile.start, None, None, facts.scale, None, real, form)


def _absorb(
    form: Form, partial: _Partial, tiles: list[_Tile], column: Array, facts: RowInputs
) -> _Partial:
    pieces = [_as_block(form, tile, column, facts) for tile in tiles]
    # Before they are widened, one instruction compares two half-precision entries.
    entries = [keep(piece.real, piece.values, -jnp.inf) for piece in pieces]
    top = functools.reduce(jnp.maximum, entries)
    pieces, largest = [blocks.widened(piece) for piece in pieces], top.astype(jnp.float32)
    shift = jnp.maximum(partial.shift, blocks.shift_for(largest, form))
    sums = blocks.rebase(partial.sums, partial.shift, shift, facts.scale)
    terms = [blocks.class_terms(piece, column, piece.label, shift) for piece in pieces]
    sums = jax.tree.map(lambda total, *xs: total + functools.reduce(jnp.add, xs), sums, *terms)

    pivot_logit, peak = partial.pivot_logit, partial.peak
    for piece in pieces:
        elsewhere = keep(piece.real, column != piece.label, True)
        pivot_logit = jnp.where(elsewhere, pivot_logit, piece.values)
    if peak is not None:
        first = jnp.full_like(peak.column, _NO_COLUMN)
        for x, tile in zip(entries, tiles, strict=True):
            first = jnp.where(x == top, jnp.minimum(first, tile.start), first)
        peak = blocks.higher_peak(peak, Peak(largest, first + column))
    return _Partial(shift, sums, pivot_logit, peak)


def _merge_threads(
    tiling: Tiling, partial: _Partial, scale: Array | None, spread: Callable[[Any], Any]
) -> _Partial:
    shift = tiling.across(jnp.max, partial.shift)
    sums = inlined(blocks.rebase)(partial.sums, partial.shift, spread(shift), scale)
    sums, pivot_logit = jax.tree.map(
        functools.partial(tiling.across, jnp.sum), (sums, partial.pivot_logit)
    )
    peak = partial.peak
    if peak is not None:
        top = tiling.across(jnp.max, peak.value)
        column = jnp.where(peak.value == spread(top), peak.column, _NO_COLUMN)
        peak = Peak(top, tiling.across(jnp.min, column))
    return _Partial(shift, sums, pivot_logit, peak)


def _merge_blocks(
    row: _Partial, scale: Array | None, parts: int, scratch: _Scratch, mailboxes: Any, place: Place
) -> _Partial:
    def mailbox(part: Any) -> Any:
        if mailboxes is not None:
            return mailboxes.at[place.rows, part]
        return plgpu.cluster_ref(scratch.mailbox, {PART: part})

    leaves, structure = jax.tree.flatten(row)
    own = scratch.mailbox if mailboxes is None else mailbox(lax.axis_index(PART))
    for i, x in enumerate(leaves):
        own[i] = lax.bitcast_convert_type(x, jnp.float32)
    sync()
    plgpu.barrier_arrive(scratch.barriers[0])
    plgpu.barrier_wait(scratch.barriers[0])
    letters = [
        [lax.bitcast_convert_type(mailbox(part)[i], x.dtype) for i, x in enumerate(leaves)]
        for part in range(parts)
    ]
    row = inlined(_merge)([jax.tree.unflatten(structure, xs) for xs in letters], scale)
    sync()
    plgpu.barrier_arrive(scratch.barriers[1])
    return row


def _merge(partials: list[_Partial], scale: Array | None) -> _Partial:
    shift = functools.reduce(jnp.maximum, [x.shift for x in partials])
    terms = [(blocks.rebase(x.sums, x.shift, shift, scale), x.pivot_logit) for x in partials]
    sums, pivot_logit = jax.tree.map(lambda *xs: functools.reduce(jnp.add, xs), *terms)
    peaks = [x.peak for x in partials if x.peak is not None]
    peak = functools.reduce(blocks.higher_peak, peaks) if peaks else None
    return _Partial(shift, sums, pivot_logit, peak)


def _slopes(form: Form, pull: Pull, found: Found, rows: RowInputs) -> tuple[Array, Sums]:
    cotangent = pull(found.shift, found.sums, rows)
    return gradient.slopes(form, rows.scale, rows.live, found.shift, cotangent)


def _gradient(
    form: Form, tile: _Tile, column: Array, facts: RowInputs, slopes: tuple[Array, Sums]
) -> Array:
    piece = _as_block(form, tile, column, facts)
    return gradient.of_logits(piece, column, piece.label, *slopes)
