"""A block's statistics and their gradient, laid out for XLA's CPU back end.

XLA hands a reduction to the YNNPACK library, and first writes its operand to memory. For the
exponentials of float32 logits that is free: they go into the gradient's buffer, and the gradient
scales them in place. Any other sum would hold a temporary of the logits' size. So in a `large`
block its terms are first added up across a few slabs of classes, in the loop that computes them.
Without a gradient, so are the exponentials. In half precision they take a buffer of their own.

No loop over the logits selects by the row mask, as that keeps LLVM from vectorising short rows.
Ignored rows are computed like all others, and their results are dropped.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.xla.gradient import d_logits, masked_cotangent, masked_shift, scrubbed
from jaxloss._backends.xla.slabs import cut, is_innermost
from jaxloss._jax.borrow import borrow_derivative
from jaxloss._math import stats
from jaxloss._math.numerics import LOG_OF_ZERO
from jaxloss._math.stats import Argmax, Block, RowStats, Sums, keep

_SLABS = 8  # XLA stops fusing an operand that is sliced much more often.
_THIN_SLABS = 32  # The most in `_slab_by_slab`.
_VECTOR = 8  # The float32 entries in a vector register.
_TURNS = 16


def _in_pairs(join: Callable[..., Array], slabs: Sequence[Array]) -> Array:
    """Joins as a balanced tree, in which a term of a sum is rounded the fewest times."""
    if not (half := len(slabs) // 2):
        return slabs[0]
    return join(_in_pairs(join, slabs[:half]), _in_pairs(join, slabs[half:]))


def _reduce_joined(
    join: Callable[..., Array], reduce: Callable[..., Array], slabs: Sequence[Array], axis: int
) -> Array:
    joined = _in_pairs(join, slabs)
    # This select changes no value. The library cannot run it, and so leaves the joins to XLA's
    # loop. Otherwise it would take them too, and each slab would be stored for it.
    return reduce(keep(joined != 0, joined), axis, keepdims=True)


def _in_slabs(join: Callable[..., Array], reduce: Callable[..., Array], x: Any, axis: int) -> Array:
    size = x.shape[axis]
    width = size // _SLABS
    if not width:
        return reduce(x, axis, keepdims=True)
    slabs = [lax.slice_in_dim(x, i * width, (i + 1) * width, axis=axis) for i in range(_SLABS)]
    result = _reduce_joined(join, reduce, slabs, axis)
    rest = lax.slice_in_dim(x, _SLABS * width, size, axis=axis)
    return join(result, reduce(rest, axis, keepdims=True)) if size % _SLABS else result


sum_in_slabs = functools.partial(
    _in_slabs, lax.add, functools.partial(jnp.sum, promote_integers=False)
)


def materialize(x: Array) -> Array:
    """The integers `x`, which a loop over the logits then reads instead of computing them again.

    XLA stores the result of a division, instead of repeating it for each entry that it is broadcast
    to. Up to JAX 0.10, neither a barrier alone nor a float's division by 1 has that effect.
    """
    return lax.div(x, lax.optimization_barrier(jnp.ones((), x.dtype)))


def _columns(large: bool, block: Block) -> Array:
    """The column numbers, stored if `large`, since within a loop XLA would count in 64 bits."""
    column = stats.columns(block.values, block.form.axis)
    return materialize(column) if large else column


def _find_argmax(x: Array, block: Block) -> Argmax:
    """Two reductions, since the single one of `lax.argmax` is not vectorised."""
    x, axis = keep(block.class_mask, x, -jnp.inf), block.form.axis
    largest = x.max(axis, keepdims=True)
    columns = jnp.where(x < largest, x.shape[axis], _columns(True, block))
    return Argmax(largest.astype(block.dtype), _in_slabs(lax.min, jnp.min, columns, axis))


def _terms(block: Block, column: Array, row: RowStats) -> Any:
    every_row = dataclasses.replace(stats.widened(block), row_mask=None)
    return stats.class_terms(every_row, column, row.target, row.shift)


def _in_turns(block: Block, row: RowStats) -> Sums:
    """The sums, from a loop over slabs. XLA would store a soft-cap that feeds several slices."""
    axis, classes = block.form.axis, block.values.shape[block.form.axis]
    width = -(-classes // _TURNS)

    def turn(fresh: Array) -> Sums:
        start = jnp.minimum(fresh, classes - width)  # The last slab may overlap its neighbour.

        def cut(x: Array) -> Array:
            wide = x.ndim and x.shape[axis] > 1
            return lax.dynamic_slice_in_dim(x, start, width, axis) if wide else x

        slab = jax.tree.map(cut, block)
        column = _columns(True, slab) + start
        slab = dataclasses.replace(slab, class_mask=keep(slab.class_mask, column >= fresh, False))
        return jax.tree.map(lambda x: x.sum(axis, keepdims=True), _terms(slab, column, row))

    sums = lax.map(turn, jnp.arange(0, classes, width, dtype=jnp.int32))
    return jax.tree.map(lambda x: x.sum(0), sums)


def measure(large: bool, block: Block) -> RowStats:
    """The statistics of a block of logits whose classes lie on one device."""
    row = stats.find_shift(block, _find_argmax if large else stats.find_argmax)
    if large:  # Otherwise the label would be checked again for each class.
        row = row._replace(target=jax.tree.map(materialize, row.target))
    if large and block.form.softcap is not None:
        sums = _in_turns(block, row)
    else:
        terms, axis = _terms(block, _columns(large, block), row), block.form.axis
        whole = functools.partial(jnp.sum, axis=axis, keepdims=True)
        total = functools.partial(sum_in_slabs, axis=axis) if large else whole
        sums = jax.tree.map(total, terms._replace(sum_exp_others=None))
        sums = sums._replace(sum_exp_others=whole(terms.sum_exp_others))
    return row.with_sums(stats.with_target(stats.widened(block), row.with_sums(sums), masked=False))


def _slab_by_slab(terms_of: Callable[..., Any], block: Block, *others: Any) -> Any:
    """The sums over classes of `terms_of(block, *others)`, whose terms are costly to compute.

    `sum_in_slabs` cuts the terms, so XLA stores them if there are many slabs or any classes are
    left over. This cuts their operands, and so takes longer to compile.
    """
    axis, classes = block.form.axis, block.values.shape[block.form.axis]
    width = max(-(-classes // _THIN_SLABS), 2)  # XLA stores each term if no reduction is left.
    if is_innermost(block.values, axis):
        width = -(-width // _VECTOR) * _VECTOR
    terms_of = jax.jit(terms_of)  # Slabs of one width are traced once.
    slabs = [
        terms_of(*cut((block, *others), axis, start, min(start + width, classes)))
        for start in range(0, classes, width)
    ]

    def total(*terms: Array) -> Array:
        whole, rest = terms[: classes // width], terms[classes // width :]
        sums = (_reduce_joined(lax.add, jnp.sum, x, axis) for x in (whole, rest) if x)
        return functools.reduce(lax.add, sums)

    return jax.tree.map(total, *slabs)


def sums_alone(block: Block, row: RowStats) -> Sums:
    """The sums of `measure` for a large block without a gradient, and so without its buffer."""
    if block.form.softcap is not None or row.has_nan is not None:
        return row.sums  # Those took no buffer, or have been read already.
    if block.values.dtype != block.dtype:
        return row.sums  # The maximum has stored the widened logits, and that buffer serves again.
    found = _slab_by_slab(_exponential_terms, block, _columns(True, block), row.with_sums(Sums()))
    total, entropy = jax.tree.map(functools.partial(keep, block.row_mask), found)
    return row.sums._replace(sum_exp_others=total, entropy_sum=entropy)


def _exponential_terms(block: Block, column: Array, row: RowStats) -> tuple[Array, Array | None]:
    terms = _terms(block, column, row)
    return terms.sum_exp_others, terms.entropy_sum


def soft_total(block: Block) -> Array:
    """The sum of `stats.soft_terms` over a large block.

    The library's logarithm is over twice as fast as XLA's, but it cannot run the select for an
    invalid probability. Without that, such an entry leaves the sum infinite or NaN, and only then
    is it taken again. Inputs in half precision would first be stored in the compute type.
    """

    def guarded() -> Array:
        return _slab_by_slab(stats.soft_terms, block).sum()

    assert block.soft is not None
    if block.form.kind != "probs" or not block.values.dtype == block.soft.dtype == block.dtype:
        return guarded()
    # The library's maximum may drop a NaN, so the root makes the floor NaN wherever the log is.
    floor = LOG_OF_ZERO + jnp.sqrt(block.values)
    total = (block.soft * jnp.maximum(jnp.log(block.values), floor)).sum()
    return lax.cond(jnp.isfinite(total), lambda: total, guarded)


def _exponentials(column: Array, block: Block, row: RowStats) -> Array:
    """The terms that `measure` has left in the gradient's buffer, but 0 where they are not finite.

    A second derivative takes the definition, which keeps a NaN in an ignored row out of it.
    """

    def definition(column: Array, block: Block, row: RowStats) -> Any:
        return stats.class_terms(stats.widened(block), column, row.target, row.shift).sum_exp_others

    terms = _terms(lax.stop_gradient(block), column, lax.stop_gradient(row)).sum_exp_others
    return borrow_derivative(keep(terms < jnp.inf, terms), definition, column, block, row)


def gradient(large: bool, block: Block, row: RowStats, cotangent: Sums) -> Array:
    """The gradient in the logits. Ignored rows get finite terms, and a cotangent of 0 on them."""
    d_sums, column = masked_cotangent(block, cotangent), _columns(large, block)
    if large and block.row_mask is not None:
        # The divisor is 2 only where the cotangent is 0, so no value changes. But XLA stores a
        # quotient, and would otherwise repeat the row's select for each class. `materialize` does
        # not work on floats.
        divisor = keep(block.row_mask, jnp.ones_like(row.shift), 2)
        d_sums = jax.tree.map(lambda x: x / divisor, d_sums)
    # A soft-cap's slope would need a second buffer, so its exponentials are computed again.
    exponentials = _exponentials(column, block, row) if block.form.softcap is None else None
    usable, shift = scrubbed(stats.without_ignored_labels(block)), masked_shift(block, row.shift)
    assert row.target is not None
    result = d_logits(usable, column, row.target, shift, d_sums, exponentials)
    return result.astype(block.values.dtype)
