"""The arithmetic of the dense and head kernels: `_math.stats` and its gradient, on tiles."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._backends.xla_gpu import gradient
from jaxloss._math import stats
from jaxloss._math.stats import Argmax, Block, Form, Frame, Sums, keep

_NO_COLUMN = np.int32(2**30)


class RowInputs(NamedTuple):
    """A kernel's inputs besides the logits. Each leaf has a value for each row, or one for all."""

    label: Any  # None if the tile is known to hold no label.
    scale: Array | None
    classes: Array | None  # The number of classes. Later columns are padding.
    row_mask: Any = None  # Needed only for the gradient, like `others`, which `LossVjp` reads.
    others: Any = None


class Found(NamedTuple):
    """What a kernel writes.

    The statistics of ignored rows are arbitrary, and so is `shifted_target` if the target lies in
    another block. `complete` masks both.
    """

    shift: Any
    sums: Sums
    argmax: Argmax | None
    gradient: Any


LossVjp = Callable[[Array, Sums, RowInputs], Sums]
"""The cotangent of a row's sums, from its shift and those sums. It runs inside the kernel."""


class Partial(NamedTuple):
    """The statistics of a row over some of its classes."""

    shift: Array
    sums: Sums
    target_logit: Any  # 0 if the target is not among them. None if it is looked up instead.
    argmax: Argmax | None
    top: Any = None  # The largest logit. Tracked only if the shift is fixed in advance.


class Edge(NamedTuple):
    """A tile at `start`, of which only the classes from `first` up to `stop` count."""

    start: Any
    first: Any
    stop: Any


class Threads(Protocol):
    """The threads that share a row. `across` reduces over them, and `spread` broadcasts back."""

    def across(self, reduce: Callable[..., Array], x: Array) -> Array: ...

    def spread(self, x: Array) -> Array: ...


class Fragment(NamedTuple):
    values: Array
    start: Any  # Its first class.
    edge: Edge | None = None


def nothing(form: Form, watch: bool, frozen: bool = False) -> Partial:
    """The `Partial` of no classes.

    With `watch`, it picks up the target's logit as the tiles pass. With `frozen`, its shift is to
    be fixed in advance instead of following the maximum.
    """
    zero: Any = np.float32(0)
    smoothing, entropy_sum = (
        zero if wanted else None for wanted in (form.smooths, form.wants_entropy)
    )
    sums = Sums(zero, smoothing_sum=smoothing, smoothing_mass=smoothing, entropy_sum=entropy_sum)
    argmax = Argmax._make((np.float32(-np.inf), np.int32(0))) if form.wants_argmax else None
    top = np.float32(-np.inf) if frozen else None
    return Partial._make((np.finfo(np.float32).min, sums, zero if watch else None, argmax, top))


def _as_block(form: Form, tile: Fragment, column: Array, rows: RowInputs) -> tuple[Block, Array]:
    """The tile as a block whose columns count from 0, and the target's column in it."""
    class_mask = None if rows.classes is None else column < rows.classes - tile.start
    if tile.edge is not None:
        inside = (column >= tile.edge.first - tile.start) & (column < tile.edge.stop - tile.start)
        class_mask = inside if class_mask is None else class_mask & inside
    target: Any = np.int32(-1) if rows.label is None else rows.label - tile.start
    return Block(tile.values, None, None, None, rows.scale, None, class_mask, form), target


def absorb(
    form: Form, partial: Partial, tiles: list[Fragment], column: Array, rows: RowInputs
) -> Partial:
    """Adds `tiles` to `partial` elementwise. The shift is updated once for all of them."""
    return _absorb(form, partial, tiles, column, rows)[0]


def absorb_and_exponentiate(
    form: Form, partial: Partial, tiles: list[Fragment], column: Array, rows: RowInputs
) -> tuple[Partial, list[Array]]:
    """`absorb`, and each tile's gradient for a cotangent of 1 on `sum_exp_others` alone."""
    partial, terms = _absorb(form, partial, tiles, column, rows)

    def pulled(tile: Fragment, term: Sums) -> Array:
        slope: Any = gradient.scaled_cotangent(term, rows.scale).sum_exp_others
        if form.softcap is not None:
            slope = stats.through_score(tile.values, form, slope)
            slope = keep(_as_block(form, tile, column, rows)[0].class_mask, slope)
        return slope

    return partial, list(map(pulled, tiles, terms))


def _absorb(
    form: Form, partial: Partial, tiles: list[Fragment], column: Array, rows: RowInputs
) -> tuple[Partial, list[Sums]]:
    pieces = [_as_block(form, tile, column, rows) for tile in tiles]
    # The maximum is taken before widening, as one instruction compares two half-precision entries.
    entries = [keep(piece.class_mask, piece.values, -jnp.inf) for piece, _ in pieces]
    top = functools.reduce(jnp.maximum, entries)
    largest = top.astype(jnp.float32)
    if partial.top is None:
        shift = jnp.maximum(partial.shift, stats.shift_for(largest, form))
        earlier = stats.rebase(partial.sums, partial.shift, shift, rows.scale, form.steep)
    else:
        shift, earlier = partial.shift, partial.sums
        partial = partial._replace(top=jnp.maximum(partial.top, largest))

    terms, target_logit, argmax = [], partial.target_logit, partial.argmax
    for piece, target in pieces:
        piece = stats.widened(piece)
        terms.append(stats.class_terms(piece, column, target, shift))
        if target_logit is not None:
            elsewhere = keep(piece.class_mask, column != target, True)
            target_logit = jnp.where(elsewhere, target_logit, piece.values)
    sums = stats.add(*terms, earlier)
    if argmax is not None:
        first = jnp.full_like(argmax.column, _NO_COLUMN)
        for x, tile in zip(entries, tiles, strict=True):
            first = jnp.where(x == top, jnp.minimum(first, tile.start), first)
        argmax = stats.higher_argmax(argmax, Argmax(largest, first + column))
    return Partial(shift, sums, target_logit, argmax, partial.top), terms


def merge_threads(form: Form, threads: Threads, partial: Partial, scale: Array | None) -> Partial:
    shift = threads.across(jnp.max, partial.shift)
    sums = stats.rebase(partial.sums, partial.shift, threads.spread(shift), scale, form.steep)
    sums, target_logit = jax.tree.map(
        lambda x: threads.across(jnp.sum, x), (sums, partial.target_logit)
    )
    argmax = partial.argmax
    if argmax is not None:
        top = threads.across(jnp.max, argmax.value)
        column = jnp.where(argmax.value == threads.spread(top), argmax.column, _NO_COLUMN)
        argmax = Argmax(top, threads.across(jnp.min, column))
    largest = None if partial.top is None else threads.across(jnp.max, partial.top)
    return Partial(shift, sums, target_logit, argmax, largest)


def merge_blocks(form: Form, partials: list[Partial], scale: Array | None) -> Partial:
    """Merges the thread blocks of a row. They look up the target's logit, so it is left out."""
    sums, shift = stats.add_rebased([(x.sums, x.shift) for x in partials], scale, form.steep)
    argmaxes = [x.argmax for x in partials if x.argmax is not None]
    argmax = functools.reduce(stats.higher_argmax, argmaxes) if argmaxes else None
    return Partial(shift, sums, None, argmax)


def conclude(form: Form, row: Partial, scale: Array | None) -> Found:
    shifted_target = stats.distance_from(
        row.shift, stats.score(row.target_logit, form), scale, form.steep
    )
    return Found(row.shift, row.sums._replace(shifted_target=shifted_target), row.argmax, None)


def complete(block: Block, found: Found) -> tuple[Frame, Sums]:
    """The frame and sums of a block, from what a kernel found."""
    assert block.label is not None and found.sums.shifted_target is not None
    frame = Frame(keep(block.row_mask, found.shift), block.label, found.argmax, None)
    sums = stats.with_target(found.sums, stats.widened(block), frame, masked=False)
    # Using the kernel's `shifted_target` spares XLA a look-up in every row.
    return frame, sums._replace(
        shifted_target=keep(stats.holds(block, block.label), found.sums.shifted_target)
    )


def find_cotangent(loss_vjp: LossVjp, found: Found, rows: RowInputs) -> tuple[Sums, Array]:
    """The cotangents of each row's sums, and its label for the second pass."""
    d_sums: Any = gradient.scaled_cotangent(loss_vjp(found.shift, found.sums, rows), rows.scale)
    # The label is made to depend on the cotangents. Otherwise the compiler would save each of the
    # first pass's comparisons with the label, to reuse them in the second.
    return d_sums, jnp.where(jnp.isnan(d_sums.sum_exp_others), -1, rows.label)


def of_tile(
    form: Form, tile: Fragment, column: Array, rows: RowInputs, shift: Array, d_sums: Any
) -> Array:
    """A tile's gradient, valid in the rows that count. It is 0 for the classes outside `edge`."""
    piece, target = _as_block(form, tile, column, rows)
    return gradient.d_logits(piece, column, target, shift, d_sums)


def differentiate(
    form: Form, tile: Fragment, column: Array, rows: RowInputs, shift: Array, d_sums: Any
) -> Array:
    """The gradient as the dense kernel stores it: for the whole tile, and 0 in ignored rows."""
    result = of_tile(form, tile._replace(edge=None), column, rows, shift, d_sums)
    # `d_sums.shifted_target` is 0 in an ignored row. With a constant 0, the compiler would select
    # after the rounding, at three times the cost.
    return jnp.where(rows.row_mask, result, d_sums.shifted_target).astype(tile.values.dtype)
