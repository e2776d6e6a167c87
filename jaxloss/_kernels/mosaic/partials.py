"""The arithmetic of the dense kernel: `_core`'s statistics and gradient, applied to tiles."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._core import block as blocks
from jaxloss._core.block import Block, Form, Peak, Sums, keep
from jaxloss._core.gpu import gradient
from jaxloss._kernels.mosaic.tilings import Edge, Tiling
from jaxloss._kernels.rows import Found, Pull, RowInputs

_NO_COLUMN = np.int32(2**30)


class Partial(NamedTuple):
    """What is known of a row from some of its classes."""

    shift: Array
    sums: Sums
    pivot_logit: Any  # 0 if the pivot is not among them, and None if nothing watches for it.
    peak: Peak | None


class Tile(NamedTuple):
    values: Array
    start: Any  # Its first class.
    edge: Edge | None = None


def nothing(form: Form, watch: bool) -> Partial:
    zero: Any = np.float32(0)
    sums = Sums(zero, spread=zero, span=zero) if form.spread else Sums(zero)
    peak = Peak._make((np.float32(-np.inf), np.int32(0))) if form.peaks else None
    return Partial._make((np.finfo(np.float32).min, sums, zero if watch else None, peak))


def _as_block(form: Form, tile: Tile, column: Array, rows: RowInputs) -> tuple[Block, Array]:
    """The tile as a block whose columns count from 0, and its pivot."""
    real = None if rows.classes is None else column < rows.classes - tile.start
    if tile.edge is not None:
        inside = (column >= tile.edge.first - tile.start) & (column < tile.edge.stop - tile.start)
        real = inside if real is None else real & inside
    return Block(
        tile.values, None, None, None, rows.scale, None, real, form
    ), rows.label - tile.start


def _total(*terms: Any) -> Any:
    return jax.tree.map(lambda *xs: functools.reduce(jnp.add, xs), *terms)


def absorb(
    form: Form, partial: Partial, tiles: list[Tile], column: Array, rows: RowInputs
) -> Partial:
    """Adds `tiles` entry by entry. The shift moves once for all of them."""
    pieces = [_as_block(form, tile, column, rows) for tile in tiles]
    # Before they are widened, one instruction compares two half-precision entries.
    entries = [keep(piece.real, piece.values, -jnp.inf) for piece, _ in pieces]
    top = functools.reduce(jnp.maximum, entries)
    largest = top.astype(jnp.float32)
    shift = jnp.maximum(partial.shift, blocks.shift_for(largest, form))

    terms, pivot_logit, peak = [], partial.pivot_logit, partial.peak
    for piece, pivot in pieces:
        piece = blocks.widened(piece)
        terms.append(blocks.class_terms(piece, column, pivot, shift))
        if pivot_logit is not None:
            elsewhere = keep(piece.real, column != pivot, True)
            pivot_logit = jnp.where(elsewhere, pivot_logit, piece.values)
    sums = _total(*terms, blocks.rebase(partial.sums, partial.shift, shift, rows.scale))
    if peak is not None:
        first = jnp.full_like(peak.column, _NO_COLUMN)
        for x, tile in zip(entries, tiles, strict=True):
            first = jnp.where(x == top, jnp.minimum(first, tile.start), first)
        peak = blocks.higher_peak(peak, Peak(largest, first + column))
    return Partial(shift, sums, pivot_logit, peak)


def merge_threads(tiling: Tiling, partial: Partial, scale: Array | None) -> Partial:
    shift = tiling.across(jnp.max, partial.shift)
    sums = blocks.rebase(partial.sums, partial.shift, tiling.spread(shift), scale)
    sums, pivot_logit = jax.tree.map(
        lambda x: tiling.across(jnp.sum, x), (sums, partial.pivot_logit)
    )
    peak = partial.peak
    if peak is not None:
        top = tiling.across(jnp.max, peak.value)
        column = jnp.where(peak.value == tiling.spread(top), peak.column, _NO_COLUMN)
        peak = Peak(top, tiling.across(jnp.min, column))
    return Partial(shift, sums, pivot_logit, peak)


def merge_blocks(partials: list[Partial], scale: Array | None) -> Partial:
    """Blocks that share a row look its pivot up."""
    shift = functools.reduce(jnp.maximum, [x.shift for x in partials])
    sums = _total(*(blocks.rebase(x.sums, x.shift, shift, scale) for x in partials))
    peaks = [x.peak for x in partials if x.peak is not None]
    peak = functools.reduce(blocks.higher_peak, peaks) if peaks else None
    return Partial(shift, sums, None, peak)


def conclude(form: Form, row: Partial) -> Found:
    gap = blocks.score(row.pivot_logit, form) - row.shift
    return Found(row.shift, row.sums._replace(gap=gap), row.peak, None)


def find_slopes(pull: Pull, found: Found, rows: RowInputs) -> tuple[Sums, Array]:
    """The slopes of each row, and its label for the second pass."""
    slopes: Any = gradient.slopes(pull(found.shift, found.sums, rows), rows.scale)
    # A label that waits for the slopes keeps the compiler from saving each earlier comparison.
    return slopes, jnp.where(jnp.isnan(slopes.rest), -1, rows.label)


def differentiate(
    form: Form, tile: Tile, column: Array, rows: RowInputs, shift: Array, slopes: Any
) -> Array:
    piece, pivot = _as_block(form, tile._replace(edge=None), column, rows)
    result = gradient.of_logits(piece, column, pivot, shift, slopes)
    # A dead row's slope is 0. A constant would be selected after the rounding, at thrice the cost.
    return jnp.where(rows.live, result, slopes.gap).astype(tile.values.dtype)
