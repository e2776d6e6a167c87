"""The gradient of a block's sums in its values, laid out for XLA's GPU back end.

It is written out, because the selects in JAX's transpose of `block_sums` cost up to a tenth more.
It is also computed in slabs (see `slabs`), so that a thread loads four entries from each slab. With
only four entries in all, it would wait on memory.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.base import may_be_split
from jaxloss._backends.xla.slabs import VECTOR, aligned_width, cut, is_innermost, numbered
from jaxloss._math import stats
from jaxloss._math.stats import Block, RowStats, Sums, keep
from jaxloss._sharding.layout import Parts, fold, unfold

_SLABS = 4  # XLA gives a concatenation of more operands a slower kernel.
_SHORT_ROW = 256  # Below this, slicing the per-row operands costs more than slabs gain.
_LEAST_SUM = 2.0**-80


def gradient(parts: Parts, block: Block, row: RowStats, cotangent: Sums) -> Array:
    d_sums = masked_cotangent(block, cotangent)
    assert row.target is not None
    if block.form.kind != "logits":
        picked = stats.pick(stats.widened(block).values, row.target, block.form.axis)
        picked = keep(block.row_mask, picked)
        at_target = stats.through_score(picked, block.form, d_sums.shifted_target)
        return _in_slabs(_of_target, parts, block, row.target, at_target)
    block = stats.without_ignored_labels(block)
    return _in_slabs(
        _of_any_logits, parts, block, row.target, masked_shift(block, row.shift), d_sums
    )


def masked_shift(block: Block, shift: Array) -> Array:
    """The shift, raised above any score in ignored rows.

    Their exponentials then stay finite, so a zero cotangent gives a zero gradient, and the row mask
    need not be an operand.
    """
    top = float(jnp.finfo(block.dtype).max) if block.form.softcap is None else 1
    return keep(block.row_mask, shift, top)


def masked_cotangent(block: Block, cotangent: Sums) -> Any:
    return jax.tree.map(lambda x: keep(block.row_mask, x), scaled_cotangent(cotangent, block.scale))


def scaled_cotangent(cotangent: Sums, scale: Array | None) -> Sums:
    """The cotangent with `scale` folded into that of `sum_exp_others`, as `d_logits` expects."""
    if scale is None or cotangent.sum_exp_others is None:
        return cotangent
    return cotangent._replace(sum_exp_others=cotangent.sum_exp_others * scale)


def _of_target(block: Block, column: Array, target: Array, at_target: Array) -> Array:
    elsewhere = jnp.where(jnp.isnan(at_target), at_target, 0)  # An invalid row is NaN throughout.
    return jnp.where(column == target, at_target, elsewhere).astype(block.values.dtype)


@jax.jit
def _of_any_logits(block: Block, column: Array, target: Array, shift: Array, d_sums: Any) -> Array:
    return d_logits(scrubbed(block), column, target, shift, d_sums).astype(block.values.dtype)


def scrubbed(block: Block) -> Block:
    """The block with -inf for padding and for logits whose score is NaN or +inf.

    Ignored rows then get a gradient of 0. In a row that counts, such a logit has already made the
    cotangent NaN.
    """
    x = stats.widened(block).values
    usable = x < jnp.inf if block.form.softcap is None else ~jnp.isnan(x)
    x = keep(keep(block.class_mask, usable, False), x, -jnp.inf)
    return dataclasses.replace(block, values=x)


def d_logits(
    block: Block,
    column: Array,
    target: Array,
    shift: Array,
    d_sums: Any,
    exponentials: Array | None = None,
) -> Array:
    """The gradient in the logits, in the compute type. It is valid in the rows that count.

    `exponentials` are the terms of `sum_exp_others`, if the caller still has them.
    """
    form, wide = block.form, stats.widened(block)
    distance = stats.distance_from(
        shift, stats.score(wide.values, form), block.scale, form.needs_tanh_tie_fix
    )
    power = stats.exponent(distance, block.scale, constant=form.has_constant_scale)
    weights = 1 if block.class_weights is None else block.class_weights
    factor = d_sums.sum_exp_others
    if d_sums.entropy_sum is not None:
        factor += d_sums.entropy_sum * (1 + stats.finite(power))
    result = factor * (jnp.exp(power) if exponentials is None else exponentials)
    if wide.soft is not None:
        result += d_sums.soft_sum * weights * keep(block.class_mask, wide.soft)
    result = jnp.where(
        column == target, 0 if d_sums.shifted_target is None else d_sums.shifted_target, result
    )
    if d_sums.smoothing_sum is not None:
        result += d_sums.smoothing_sum * weights
    return keep(block.class_mask, stats.through_score(wide.values, form, result))


def largest_entry(block: Block, sums: Any, cotangent: Any) -> Array:
    """A bound on each row of the gradient for class indices, from the row's `sums` alone.

    It adds the magnitudes of the terms of `d_logits`, with each exponential replaced by the sum of
    all. That needs a shift which no score exceeds. The sum may underflow in a confident row, so it
    gets a floor, without which the cotangent over the bound would overflow.
    """
    scale = 1 if block.scale is None else block.scale
    others = jnp.maximum(sums.sum_exp_others, _LEAST_SUM)
    bound = abs(cotangent.sum_exp_others * scale * others)
    if cotangent.shifted_target is not None:
        bound += abs(cotangent.shifted_target)
    if cotangent.entropy_sum is not None:
        bound += abs(cotangent.entropy_sum) * (others - scale * sums.entropy_sum)
    if cotangent.smoothing_sum is not None:
        weight = 1 if block.class_weights is None else abs(block.class_weights).max()
        bound += abs(cotangent.smoothing_sum) * weight
    return bound / (block.form.softcap or 1)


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
