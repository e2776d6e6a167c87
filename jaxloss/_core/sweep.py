"""A block's statistics in one read of the logits, laid out for XLA's GPU back end.

The class axis is cut into a few slabs. The entries at one offset in every slab form a tiny
block, summed in registers about its own maximum, and one `lax.reduce` merges those blocks.
Merging single entries instead would be bound by arithmetic. A short class axis gets one slab
for each class and no reduction at all.

Only values come from here: derivatives come from `block.block_sums`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._core import block as blocks
from jaxloss._core.block import NO_CLASS, Block, Frame, Peak, Sums

State = TypeVar("State")

_MOST_UNROLLED = 32
_FEWEST_SLABS, _MOST_SLABS = 8, 32
_WIDEST_SLAB = 16384  # XLA splits a wider reduction into two, and the first of them is slow.
_ALIGN = 8


class _Partial(NamedTuple):
    shift: Array
    scale: Array | None  # Carried along, because a reducer cannot close over traced values.
    sums: Sums
    peak: Peak | None


def _slab_width(classes: int) -> int:
    if classes <= _MOST_UNROLLED:
        return 1
    count = min(max(_FEWEST_SLABS, -(-classes // _WIDEST_SLAB)), _MOST_SLABS)
    return -(-classes // (count * _ALIGN)) * _ALIGN


def _slabs(block: Block) -> Iterator[tuple[Block, Array]]:
    """Slabs of one width, each with its column numbers. The last may overlap its neighbour."""
    axis = block.form.axis
    classes = block.values.shape[axis]
    width = _slab_width(classes)
    for fresh in range(0, classes, width):
        start = min(fresh, classes - width)
        cut = functools.partial(
            lax.slice_in_dim, start_index=start, limit_index=start + width, axis=axis
        )
        values, soft, weights, real = jax.tree.map(
            cut, (block.values, block.soft, block.class_weights, block.real)
        )
        column = blocks.columns(values, axis) + start
        if start < fresh:
            real = column >= fresh if real is None else real & (column >= fresh)
        slab = dataclasses.replace(
            block, values=values, soft=soft, class_weights=weights, real=real, live=None
        )
        yield slab, column


def _reduce(state: State, unit: State, merge: Callable[[State, State], State], axis: int) -> State:
    leaves = jax.tree.leaves(state)
    shape = jnp.broadcast_shapes(*(x.shape for x in leaves))
    state = jax.tree.map(lambda x: x + jnp.zeros_like(leaves[0], x.dtype), state)
    if shape[axis] == 1:
        return state
    unit = jax.tree.map(lambda x, value: np.asarray(value, x.dtype), state, unit)
    return jax.tree.map(lambda x: jnp.expand_dims(x, axis), lax.reduce(state, unit, merge, (axis,)))


def _peak_across(slabs: list[tuple[Block, Array]]) -> Peak:
    entries = [(blocks.keep(s.real, s.values.astype(s.dtype), -jnp.inf), c) for s, c in slabs]
    largest = functools.reduce(jnp.maximum, [x for x, _ in entries])
    # A repeated column reads -inf, so it can tie only where the whole row is -inf.
    first = jnp.full_like(largest, NO_CLASS, jnp.int32)
    for x, column in reversed(entries):
        first = jnp.where(x == largest, column, first)
    return Peak(largest, first)


def _merge_peaks(a: Peak, b: Peak) -> Peak:
    first = (a.value > b.value) | ((a.value == b.value) & (a.column < b.column))
    return Peak(jnp.maximum(a.value, b.value), jnp.where(first, a.column, b.column))


_NO_PEAK = Peak(-np.inf, NO_CLASS)  # type: ignore[arg-type]


def _find_peak(x: Array, block: Block) -> Peak:
    slabs = list(_slabs(dataclasses.replace(block, values=x)))
    peak = _reduce(_peak_across(slabs), _NO_PEAK, _merge_peaks, block.form.axis)
    # A row with a NaN matches no column, and must still have a pivot.
    return peak._replace(column=jnp.where(peak.column == NO_CLASS, 0, peak.column))


def _pack(sums: Sums) -> Sums:
    """Makes one operand of two sums that both need the soft-capped score.

    XLA charges the `tanh` once for each operand of a reduction that it feeds. At two, it
    prefers to write all the scores to memory.
    """
    if sums.rest is None or sums.spread is None:
        return sums
    return sums._replace(rest=lax.complex(sums.rest, sums.spread), spread=None)


def _unpack(sums: Sums) -> Sums:
    if sums.rest is None or not jnp.iscomplexobj(sums.rest):
        return sums
    return sums._replace(rest=sums.rest.real, spread=sums.rest.imag)


def _merge(a: _Partial, b: _Partial) -> _Partial:
    shift = jnp.maximum(a.shift, b.shift)
    scale = jax.tree.map(jnp.maximum, a.scale, b.scale)
    moved = [blocks.rebase(_unpack(x.sums), x.shift, shift, scale) for x in (a, b)]
    peak = None if a.peak is None or b.peak is None else _merge_peaks(a.peak, b.peak)
    return _Partial(shift, scale, _pack(jax.tree.map(jnp.add, *moved)), peak)


def sweep(block: Block) -> tuple[Frame, Sums]:
    """The frame and the sums of a block of logits. Soft labels take a pass more, for the pivot."""
    form = block.form
    frame = blocks.find_frame(block, _find_peak) if block.soft is not None else None
    pivot = block.label if frame is None else frame.pivot

    slabs = list(_slabs(block))
    peak = _peak_across(slabs)
    shift = blocks.shift_for(peak.value, form)
    terms = [blocks.class_terms(blocks.cleaned(s), c, pivot, shift) for s, c in slabs]
    sums = jax.tree.map(lambda *xs: functools.reduce(jnp.add, xs), *terms)
    wants_peak = form.peaks and frame is None
    state = _Partial(shift, block.scale, _pack(sums), peak if wants_peak else None)
    unit = jax.tree.map(lambda _: 0, state)._replace(
        shift=jnp.finfo(block.dtype).min, peak=_NO_PEAK if wants_peak else None
    )
    total = _reduce(state, unit, _merge, form.axis)

    shift = blocks.keep(block.live, total.shift)
    frame = Frame(shift, pivot, total.peak, None) if frame is None else frame._replace(shift=shift)
    return frame, blocks.with_pivot(_unpack(total.sums), block, frame, blocks.pick_by_gather)
