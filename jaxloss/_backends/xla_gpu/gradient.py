"""The gradient of a block's sums in its values, laid out for XLA's GPU back end.

It is written out, because the selects in JAX's transpose of `block_sums` cost up to a tenth more.
It is also formed in slabs: a thread then takes four entries from each, where with only four in
all it would wait on memory.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.xla_gpu.slabs import VECTOR, aligned_width, cut, is_innermost, numbered
from jaxloss._math import stats
from jaxloss._math.stats import Block, Frame, Sums, keep
from jaxloss._sharding.layout import Parts, fold, may_be_split, unfold

_SLABS = 4  # XLA gives a concatenation of more operands a slower kernel.
_SHORT_ROW = 256  # Below this, slicing the per-row operands costs more than slabs gain.


def gradient(parts: Parts, block: Block, frame: Frame, cotangent: Sums) -> Array:
    pull = live_slopes(block, cotangent)
    assert frame.pivot is not None
    if block.form.kind != "logits":
        picked = stats.pick(stats.widened(block).values, frame.pivot, block.form.axis)
        picked = keep(block.live, picked)
        at_pivot = stats.through_score(picked, block.form, pull.gap)
        return _in_slabs(_of_pivot, parts, block, frame.pivot, at_pivot)
    return _in_slabs(
        _of_any_logits, parts, block, frame.pivot, live_shift(block, frame.shift), pull
    )


def live_shift(block: Block, shift: Array) -> Array:
    """A shift above any score spares dead rows an operand of their own."""
    top = float(jnp.finfo(block.dtype).max) if block.form.softcap is None else 1
    return keep(block.live, shift, top)


def live_slopes(block: Block, cotangent: Sums) -> Any:
    return jax.tree.map(lambda x: keep(block.live, x), slopes(cotangent, block.scale))


def slopes(cotangent: Sums, scale: Array | None) -> Sums:
    """The cotangent with the factor that is common to a row, as `of_logits` takes it."""
    if scale is None or cotangent.rest is None:
        return cotangent
    return cotangent._replace(rest=cotangent.rest * scale)


def _of_pivot(block: Block, column: Array, pivot: Array, at_pivot: Array) -> Array:
    elsewhere = jnp.where(jnp.isnan(at_pivot), at_pivot, 0)  # An invalid row is NaN throughout.
    return jnp.where(column == pivot, at_pivot, elsewhere).astype(block.values.dtype)


@jax.jit
def _of_any_logits(block: Block, column: Array, pivot: Array, shift: Array, pull: Any) -> Array:
    x = stats.widened(block).values
    # What is scrubbed here has already made the cotangent NaN, unless its row is dead.
    usable = x < jnp.inf if block.form.softcap is None else ~jnp.isnan(x)
    scrubbed = dataclasses.replace(block, values=keep(keep(block.real, usable, False), x, -jnp.inf))
    return of_logits(scrubbed, column, pivot, shift, pull).astype(block.values.dtype)


def of_logits(block: Block, column: Array, pivot: Array, shift: Array, pull: Any) -> Array:
    """The gradient of live rows, in the compute type."""
    form, wide = block.form, stats.widened(block)
    scores, pull_back = jax.vjp(lambda x: stats.score(x, form), wide.values)
    distance = stats.distance_from(shift, scores, block.scale, form.steep)
    power = stats.exponent(distance, block.scale, bounded=form.softcap is not None)
    weights = 1 if block.class_weights is None else block.class_weights
    slope = (
        pull.rest if pull.moment is None else pull.rest + pull.moment * (1 + stats.finite(power))
    )
    result = slope * jnp.exp(power)
    if wide.soft is not None:
        result += pull.dot * weights * keep(block.real, wide.soft)
    result = jnp.where(column == pivot, pull.gap, result)
    if pull.spread is not None:
        result += pull.spread * weights
    return keep(block.real, pull_back(result)[0])


def _in_slabs(function: Callable[..., Array], parts: Parts, block: Block, *per_row: Any) -> Array:
    operands, axis = (*numbered(block), *per_row), block.form.axis
    if parts is None:
        return function(*operands)
    if parts == 1:
        return _by_slab(function, operands, axis)
    folded = jax.tree.map(
        lambda x: fold(x, axis, min(parts, x.shape[axis])) if x.ndim else x, operands
    )
    return unfold(_by_slab(function, folded, axis + 1), axis)


def _by_slab(function: Callable[..., Array], operands: Any, class_axis: int) -> Array:
    values = operands[0].values
    axis, width = _choose_cut(values, class_axis)
    if width is None:
        return function(*operands)
    size = values.shape[axis]
    cuts = (cut(operands, axis, start, min(start + width, size)) for start in range(0, size, width))
    return jnp.concatenate([function(*operands) for operands in cuts], axis)


def _choose_cut(values: Array, axis: int) -> tuple[int, int | None]:
    """An axis and a slab width that leave every slab aligned for vector loads, if any do."""
    shape = values.shape
    if not is_innermost(values, axis):
        return axis, -(-shape[axis] // _SLABS)
    if shape[axis] % VECTOR == 0:
        return axis, aligned_width(shape[axis], _SLABS)
    if shape[axis] >= _SHORT_ROW:
        for other, size in enumerate(shape[:axis]):
            divides = isinstance(size, int) and size > 0 and size % (_SLABS * VECTOR) == 0
            if divides and not may_be_split(values, other):
                return other, size // _SLABS
    return axis, None
