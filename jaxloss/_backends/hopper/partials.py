"""The arithmetic of the kernels on logits: `_core`'s statistics and gradient, applied to tiles."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._backends.xla_gpu import gradient
from jaxloss._math import stats
from jaxloss._math.stats import Block, Form, Frame, Peak, Sums, keep

_NO_COLUMN = np.int32(2**30)


class RowInputs(NamedTuple):
    """Each leaf has a value for each row, or one for all."""

    label: Any  # None where a tile is known to hold none.
    scale: Array | None
    classes: Array | None  # Later columns are padding.
    live: Any = None  # This and `others` are for the gradient.
    others: Any = None


class Found(NamedTuple):
    """What the kernel writes. Dead rows are arbitrary, as is the gap of a pivot held elsewhere."""

    shift: Any
    sums: Sums
    peak: Peak | None
    gradient: Any


Pull = Callable[[Array, Sums, RowInputs], Sums]
"""The cotangent of a row's sums, from its shift and those sums. It runs inside the kernel."""


class Partial(NamedTuple):
    """What is known of a row from some of its classes."""

    shift: Array
    sums: Sums
    pivot_logit: Any  # 0 if the pivot is not among them, and None if nothing watches for it.
    peak: Peak | None
    top: Any = None  # The largest logit, if the shift is given and so does not follow it.


class Edge(NamedTuple):
    """A tile at `start`, of which only the classes from `first` up to `stop` count."""

    start: Any
    first: Any
    stop: Any


class Threads(Protocol):
    """Those that share a row."""

    def across(self, reduce: Callable[..., Array], x: Array) -> Array: ...

    def spread(self, x: Array) -> Array: ...


class Tile(NamedTuple):
    values: Array
    start: Any  # Its first class.
    edge: Edge | None = None


def nothing(form: Form, watch: bool, frozen: bool = False) -> Partial:
    zero: Any = np.float32(0)
    spread, moment = (zero if wanted else None for wanted in (form.spread, form.moment))
    sums = Sums(zero, spread=spread, span=spread, moment=moment)
    peak = Peak._make((np.float32(-np.inf), np.int32(0))) if form.peaks else None
    top = np.float32(-np.inf) if frozen else None
    return Partial._make((np.finfo(np.float32).min, sums, zero if watch else None, peak, top))


def _as_block(form: Form, tile: Tile, column: Array, rows: RowInputs) -> tuple[Block, Array]:
    """The tile as a block whose columns count from 0, and its pivot."""
    real = None if rows.classes is None else column < rows.classes - tile.start
    if tile.edge is not None:
        inside = (column >= tile.edge.first - tile.start) & (column < tile.edge.stop - tile.start)
        real = inside if real is None else real & inside
    pivot: Any = np.int32(-1) if rows.label is None else rows.label - tile.start
    return Block(tile.values, None, None, None, rows.scale, None, real, form), pivot


def absorb(
    form: Form, partial: Partial, tiles: list[Tile], column: Array, rows: RowInputs
) -> Partial:
    """Adds `tiles` entry by entry. The shift moves once for all of them."""
    return _absorb(form, partial, tiles, column, rows)[0]


def absorb_and_exponentiate(
    form: Form, partial: Partial, tiles: list[Tile], column: Array, rows: RowInputs
) -> tuple[Partial, list[Array]]:
    """`absorb`, and each tile's gradient for a cotangent of 1 on `rest` alone."""
    partial, terms = _absorb(form, partial, tiles, column, rows)

    def pulled(tile: Tile, term: Sums) -> Array:
        slope: Any = gradient.slopes(term, rows.scale).rest
        if form.softcap is not None:
            slope = stats.through_score(tile.values, form, slope)
            slope = keep(_as_block(form, tile, column, rows)[0].real, slope)
        return slope

    return partial, list(map(pulled, tiles, terms))


def _absorb(
    form: Form, partial: Partial, tiles: list[Tile], column: Array, rows: RowInputs
) -> tuple[Partial, list[Sums]]:
    pieces = [_as_block(form, tile, column, rows) for tile in tiles]
    # Before they are widened, one instruction compares two half-precision entries.
    entries = [keep(piece.real, piece.values, -jnp.inf) for piece, _ in pieces]
    top = functools.reduce(jnp.maximum, entries)
    largest = top.astype(jnp.float32)
    if partial.top is None:
        shift = jnp.maximum(partial.shift, stats.shift_for(largest, form))
        earlier = stats.rebase(partial.sums, partial.shift, shift, rows.scale, form.steep)
    else:
        shift, earlier = partial.shift, partial.sums
        partial = partial._replace(top=jnp.maximum(partial.top, largest))

    terms, pivot_logit, peak = [], partial.pivot_logit, partial.peak
    for piece, pivot in pieces:
        piece = stats.widened(piece)
        terms.append(stats.class_terms(piece, column, pivot, shift))
        if pivot_logit is not None:
            elsewhere = keep(piece.real, column != pivot, True)
            pivot_logit = jnp.where(elsewhere, pivot_logit, piece.values)
    sums = stats.add(*terms, earlier)
    if peak is not None:
        first = jnp.full_like(peak.column, _NO_COLUMN)
        for x, tile in zip(entries, tiles, strict=True):
            first = jnp.where(x == top, jnp.minimum(first, tile.start), first)
        peak = stats.higher_peak(peak, Peak(largest, first + column))
    return Partial(shift, sums, pivot_logit, peak, partial.top), terms


def merge_threads(form: Form, threads: Threads, partial: Partial, scale: Array | None) -> Partial:
    shift = threads.across(jnp.max, partial.shift)
    sums = stats.rebase(partial.sums, partial.shift, threads.spread(shift), scale, form.steep)
    sums, pivot_logit = jax.tree.map(
        lambda x: threads.across(jnp.sum, x), (sums, partial.pivot_logit)
    )
    peak = partial.peak
    if peak is not None:
        top = threads.across(jnp.max, peak.value)
        column = jnp.where(peak.value == threads.spread(top), peak.column, _NO_COLUMN)
        peak = Peak(top, threads.across(jnp.min, column))
    largest = None if partial.top is None else threads.across(jnp.max, partial.top)
    return Partial(shift, sums, pivot_logit, peak, largest)


def merge_blocks(form: Form, partials: list[Partial], scale: Array | None) -> Partial:
    """Blocks that share a row look its pivot up."""
    sums, shift = stats.add_rebased([(x.sums, x.shift) for x in partials], scale, form.steep)
    peaks = [x.peak for x in partials if x.peak is not None]
    peak = functools.reduce(stats.higher_peak, peaks) if peaks else None
    return Partial(shift, sums, None, peak)


def conclude(form: Form, row: Partial, scale: Array | None) -> Found:
    gap = stats.distance_from(row.shift, stats.score(row.pivot_logit, form), scale, form.steep)
    return Found(row.shift, row.sums._replace(gap=gap), row.peak, None)


def complete(block: Block, found: Found) -> tuple[Frame, Sums]:
    """The frame and sums of a block, from what a kernel found."""
    assert block.label is not None and found.sums.gap is not None
    frame = Frame(keep(block.live, found.shift), block.label, found.peak, None)
    sums = stats.with_pivot(found.sums, stats.widened(block), frame, masked=False)
    # The kernel's gap spares XLA a look-up in every row.
    return frame, sums._replace(gap=keep(stats.holds(block, block.label), found.sums.gap))


def find_slopes(pull: Pull, found: Found, rows: RowInputs) -> tuple[Sums, Array]:
    """The slopes of each row, and its label for the second pass."""
    slopes: Any = gradient.slopes(pull(found.shift, found.sums, rows), rows.scale)
    # A label that waits for the slopes keeps the compiler from saving each earlier comparison.
    return slopes, jnp.where(jnp.isnan(slopes.rest), -1, rows.label)


def of_tile(
    form: Form, tile: Tile, column: Array, rows: RowInputs, shift: Array, slopes: Any
) -> Array:
    """The gradient of live rows, which is 0 outside the tile's edge."""
    piece, pivot = _as_block(form, tile, column, rows)
    return gradient.of_logits(piece, column, pivot, shift, slopes)


def differentiate(
    form: Form, tile: Tile, column: Array, rows: RowInputs, shift: Array, slopes: Any
) -> Array:
    result = of_tile(form, tile._replace(edge=None), column, rows, shift, slopes)
    # A dead row's slope is 0. A constant would be selected after the rounding, at thrice the cost.
    return jnp.where(rows.live, result, slopes.gap).astype(tile.values.dtype)
