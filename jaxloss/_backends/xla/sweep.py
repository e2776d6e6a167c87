"""A block's statistics in one read of the logits, laid out for XLA's GPU back end.

The class axis is cut into a few slabs, and a thread handles the entries at one offset in all of
them. Those form a tiny block, which is summed in registers with its own maximum as the shift, and
one `lax.reduce` merges such blocks. Merging single entries would be bound by arithmetic. A short
class axis gets one slab for each class and no reduction at all.

Shifting by the label's logit would also take one read, but needs a `lax.cond` for overflow, which
one bad row triggers for the whole batch and `vmap` turns into both branches.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._backends.xla.slabs import aligned_width, cut, numbered
from jaxloss._math import stats
from jaxloss._math.merge import ALONE, merge
from jaxloss._math.stats import Argmax, Block, RowStats, Sums

State = TypeVar("State")

MOST_CLASSES = 2**24  # Column numbers pass through float32, which is exact up to here.
# The most entries that a thread sums at once. Up to this many classes, each is a slab.
MOST_SLABS = 32
# The usual number of slabs with class indices, and with soft labels.
_USUAL_SLABS, _SOFT_SLABS = 16, 4
_WIDEST_SLAB = 16384  # XLA splits a wider reduction into two, and the first of them is slow.
_WARP = 32


def _slab_width(block: Block) -> int:
    form = block.form
    classes = block.values.shape[form.axis]
    if classes <= MOST_SLABS:
        return 1
    count = _USUAL_SLABS if block.soft is None else _SOFT_SLABS
    few_registers = block.soft is None and not (form.smooths or form.wants_argmax or form.softcap)
    if few_registers and classes <= MOST_SLABS * _WARP:
        count = MOST_SLABS  # One warp covers the row in one step.
    count = min(max(count, -(-classes // _WIDEST_SLAB)), MOST_SLABS)
    return aligned_width(classes, count)


def _slabs(block: Block) -> Iterator[tuple[Block, Array]]:
    """Slabs of one width, each with its column numbers. The last may overlap its neighbour."""
    axis, whole = block.form.axis, numbered(block)
    classes = block.values.shape[axis]
    width = _slab_width(block)
    for fresh in range(0, classes, width):
        start = min(fresh, classes - width)
        slab, column = cut(whole, axis, start, start + width)
        if start < fresh:
            slab = dataclasses.replace(
                slab, class_mask=stats.keep(slab.class_mask, column >= fresh, False)
            )
        yield slab, column


def _reduce(state: State, unit: State, join: Callable[[State, State], State], axis: int) -> State:
    """Reduces a tree of floats along `axis` with `join`. Its first leaf has the full shape.

    The leaves are packed in pairs, as complex numbers, so that the reduction has fewer operands.
    XLA's cost model counts shared work once for each operand that it feeds, and would write that
    work to memory instead of fusing it twice.
    """
    leaves, structure = jax.tree.flatten(state)
    leaves = [x + jnp.zeros_like(leaves[0]) for x in leaves]
    if leaves[0].shape[axis] == 1:
        return jax.tree.unflatten(structure, leaves)

    def pack(xs: list[Array]) -> list[Array]:
        return [*map(lax.complex, xs[::2], xs[1::2]), *xs[len(xs) // 2 * 2 :]]

    def unpack(xs: list[Array]) -> State:
        parts = [(x.real, x.imag) if jnp.iscomplexobj(x) else (x,) for x in xs]
        return jax.tree.unflatten(structure, [x for part in parts for x in part])

    def join_packed(a: list[Array], b: list[Array]) -> list[Array]:
        # Inlined, because XLA (as of JAX 0.11.2) crashes on an unused reduction that holds a call.
        with jax.disable_jit():
            return pack(jax.tree.leaves(join(unpack(a), unpack(b))))

    units = pack([jnp.asarray(x, leaves[0].dtype) for x in jax.tree.leaves(unit)])
    totals = lax.reduce(pack(leaves), units, join_packed, (axis,))
    return unpack([jnp.expand_dims(x, axis) for x in totals])


def _find_argmax(x: Array, block: Block) -> Argmax:
    slabs = _slabs(dataclasses.replace(block, values=x))
    argmax, *later = (
        Argmax(stats.keep(s.class_mask, s.values, -jnp.inf), column) for s, column in slabs
    )
    for other in later:
        argmax = jax.tree.map(
            functools.partial(jnp.where, other.value > argmax.value), other, argmax
        )
    argmax = argmax._replace(column=argmax.column.astype(block.dtype))
    argmax = _reduce(argmax, Argmax._make([-np.inf, 0]), stats.higher_argmax, block.form.axis)
    return argmax._replace(column=argmax.column.astype(jnp.int32))


def _merge(fix_ties: bool, a: Any, b: Any) -> tuple[RowStats, Array | None]:
    """Merges two `(statistics, scale)` pairs. A reducer cannot close over a traced scale."""
    scale = jax.tree.map(jnp.maximum, a[1], b[1])
    return merge(ALONE, [a[0], b[0]], scale, fix_ties), scale


# Jitted so that slabs of one shape are traced once. Every platform traces this module.
_class_terms = jax.jit(stats.class_terms)


def sweep(block: Block) -> RowStats:
    """The statistics of a block of logits.

    Soft labels take an extra pass, to find the argmax that serves as their target. When only the
    metrics need the argmax, XLA finds it in the same kernel as the sums.
    """
    block = stats.widened(block)
    slabs, axis = list(_slabs(block)), block.form.axis
    found = None
    if block.soft is not None or block.form.wants_argmax:
        found = stats.find_shift(block, _find_argmax)
    target = block.label if found is None else found.target

    def across(shift: Array) -> Sums:
        return stats.add(*(_class_terms(slab, column, target, shift) for slab, column in slabs))

    if block.soft is not None:
        assert found is not None
        sums = jax.tree.map(lambda x: x.sum(axis, keepdims=True), across(found.shift))
        row = found.with_sums(sums)
    else:
        entries = [stats.keep(slab.class_mask, slab.values, -jnp.inf) for slab, _ in slabs]
        # The maximum is computed twice, in opposite orders, so that XLA sees two values that each
        # feed one operand of the reduction (see `_reduce`).
        shift, twin = (
            stats.shift_for(functools.reduce(jnp.maximum, order), block.form)
            for order in (entries, entries[::-1])
        )
        state = RowStats(across(shift), twin if block.form.smooths else shift), block.scale
        zeros, no_scale = jax.tree.map(lambda _: 0, state)
        unit = zeros._replace(shift=jnp.finfo(block.dtype).min), no_scale
        row, _ = _reduce(
            state, unit, functools.partial(_merge, block.form.needs_tanh_tie_fix), axis
        )
        shift = stats.keep(block.row_mask, row.shift)
        row = RowStats(row.sums, shift, target, found.argmax if found else None)
    return row.with_sums(stats.with_target(block, row, masked=False))
