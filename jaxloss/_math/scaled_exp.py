"""The scaled-exponential method: a block's sums and gradient from one pass over its logits.

The fused head uses it in bfloat16. `_math.stats` defines the notation. Nothing here is
differentiated.

**One factor for each row.** Off the target, a score `s[j]` then reaches the loss only through its
term of `E`, which is `sum_exp_others`. So

    d loss / d s[j] = g[E] * (c * exp(c * d[j]))

The cotangent `g[E]` needs the sum of the whole row, but it is a single number for that row. The
bracket needs no sum, so it is stored while `E` is added up, times the derivative of the soft-cap if
there is one. The two matmuls that take the gradient then apply `g[E]` to the rows of `hidden` and
of `d_hidden`, which are small, and no second pass has to scale the stored matrix.

**The shift is guessed.** All of a row's stored exponentials must have the same shift, so it has to
be fixed before the pass, and finding the maximum would take a pass of its own. Any shift gives the
same loss and gradient while the numbers stay in range, and bfloat16 has the range of float32. So
the guess is the largest of a few logits of the row.

**A guess that is far off** lies so far below the maximum that `E` exceeds a limit. The row has
then gone *astray*. Such rows are gathered, and the pass is repeated for them alone, with their true
maxima. A bad guess therefore costs its own row's time again, and does not spoil the result.

**The target's entry** is not part of `E`, and its gradient comes from the cotangent of
`shifted_target`. The pass stores 0 there. Once the cotangents are known, `factor_gradient` writes
in the target's gradient divided by the row's factor, and the matmuls multiply that back.

**Label smoothing** without a soft-cap adds `g[smoothing_sum]` to every entry of a row. That is a
matrix of rank one, which the kernel's matmuls add to their results. It is not stored.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax.mapped import largest_over_examples
from jaxloss._math import stats
from jaxloss._math.head import Gradient, Head, Matmuls, float16_divisor
from jaxloss._math.numerics import divide
from jaxloss._math.selection import positions, put_rows, take_rows
from jaxloss._math.stats import Block, RowStats, Sums, Want, keep

# Off the label, the gradient must be the exponential times one factor for each row.
ABILITIES = Want.CLASS_WEIGHTS | Want.ARGMAX | Want.FORMULA | Want.SCALE_SLOPE
# How many logits of a row the guess looks at, besides the label's. A larger sample costs more, and
# makes a second pass less likely.
SAMPLE = 128
BATCHES = 32  # Rows that went astray are repeated in batches, each this fraction of the block.
# The largest `sum_exp_others` that is accepted from a guessed shift. A row's factor is about its
# cotangent over that sum, and times a hidden state it must not flush to 0 for a cotangent of 1e-20.
_LARGEST_SUM = 2.0**40
# A floor under a row's factor keeps the entries that `with_entries` writes below the first of
# these, well within bfloat16's range. The second leaves room for the product with a hidden state.
_LARGEST_ENTRY, _SAFE_FACTOR = 2.0**75, 2.0**-100


def applies(matmuls: Matmuls, wants: Want) -> bool:
    """Whether a loss that `wants` these can keep exponentials, which need bfloat16's range."""
    return matmuls.dtype == jnp.bfloat16 and wants in ABILITIES


def exponentials(
    block: Block,
    row_sums: Callable[[Array], Array],
    *,
    wide: bool = False,
    shift: Array | None = None,
    twice: bool = False,
) -> tuple[RowStats, Array]:
    """The statistics, with the target's logit, and the bfloat16 `unit_gradient`.

    The guess is the largest of the label's logit and the row's first `SAMPLE` logits. If the argmax
    is wanted, the maximum has to be found anyway, and nothing is guessed. Nor is it if `wide`,
    which leaves the exponentials in the compute type, or if an earlier pass has found the `shift`.

    With `twice`, the matrix gets exponentials of its own, and a barrier hides that they are equal.
    XLA then reads the logits once for both. On some GPUs it would write shared ones to memory.
    """
    form = block.form
    assert block.label is not None and form.axis == 1
    argmax = stats.find_argmax(block.values, block) if form.wants_argmax else None
    at_label = stats.pick(block.values, block.label, 1)

    def largest_of(block: Block, count: int | None = None) -> Array:
        values, class_mask = jax.tree.map(lambda x: x[:, :count], (block.values, block.class_mask))
        return keep(class_mask, values, -jnp.inf).max(1, keepdims=True)

    def attempt(block: Block, largest: Array) -> tuple[RowStats, Array]:
        return at(block, keep(block.row_mask, stats.shift_for(largest, form)))

    def at(block: Block, shift: Array) -> tuple[RowStats, Array]:
        row = RowStats(Sums(), shift, block.label)
        terms_at = functools.partial(
            stats.class_terms, block, stats.columns(block.values, 1), block.label
        )
        sums = jax.tree.map(row_sums, terms := terms_at(shift))
        sums = stats.with_target(block, row.with_sums(sums), masked=False)
        matrix = unit_gradient(block, terms_at(lax.optimization_barrier(shift)) if twice else terms)
        return row.with_sums(sums), matrix if wide else matrix.astype(jnp.bfloat16)

    if shift is not None:
        row, matrix = at(block, shift)
    elif argmax is not None or wide:
        row, matrix = attempt(block, largest_of(block) if argmax is None else argmax.value)
    else:
        guess = keep(stats.holds(block, block.label), at_label, -jnp.inf)
        row, matrix = attempt(block, jnp.maximum(largest_of(block, SAMPLE), guess))
        assert row.sums.sum_exp_others is not None
        astray = row.sums.sum_exp_others > _LARGEST_SUM
        row, matrix = repaired(block, (row, matrix), astray, lambda x, _: attempt(x, largest_of(x)))
    return row._replace(argmax=argmax, target_logit=at_label), matrix


def repaired(
    block: Block,
    found: tuple[RowStats, Array],
    astray: Array,
    attempt: Callable[[Block, Array], tuple[RowStats, Array]],
    unit: int = 1,
) -> tuple[RowStats, Array]:
    """What a pass has `found`, with the results of a second `attempt` in the rows `astray`.

    That gets a block of some such rows, a multiple of `unit` if there are enough, and their
    positions. The loop writes in place, and usually has no step.
    """
    rows = astray.shape[0]
    batch = min(max(rows // (BATCHES * unit), 1) * unit, rows)

    def again(index: Array, found: tuple[RowStats, Array]) -> tuple[RowStats, Array]:
        at, values = positions(astray[:, 0], batch)[0][index], block.values
        label, row_mask = take_rows(at, (block.label, block.row_mask))
        if isinstance(values, Head):
            values = values.replace(hidden=take_rows(at, values.hidden))
        else:
            values = take_rows(at, values)
        scale = block.scale
        if scale is not None and scale.ndim:
            scale = keep(row_mask, take_rows(at, scale), 1)
        some = block.replace(values=values, label=label, row_mask=row_mask, scale=scale)
        return put_rows(at, found, attempt(some, at))

    steps = largest_over_examples(-(-astray.sum(dtype=jnp.int32) // batch))
    return lax.fori_loop(jnp.zeros_like(steps), steps, again, found)


def unit_gradient(block: Block, terms: Sums) -> Array:
    """What is stored: the gradient for a cotangent of 1 on `sum_exp_others`, from its terms."""
    assert terms.sum_exp_others is not None
    slope = terms.sum_exp_others if block.scale is None else terms.sum_exp_others * block.scale
    if block.form.softcap is None:
        return slope
    slope = stats.through_score(keep(block.row_mask, block.values), block.form, slope)
    return keep(block.class_mask, slope)


def factor_gradient(block: Block, row: RowStats, matrix: Array, cotangent: Sums) -> Gradient:
    """The gradient of the logits for `cotangent`. Only the target's entries are computed."""
    assert block.label is not None and row.target_logit is not None
    assert cotangent.sum_exp_others is not None
    if cotangent.shifted_target is None:
        return Gradient(matrix, cotangent.sum_exp_others)
    at_target = stats.target_gradient(block, row.target_logit, cotangent)
    factor, uniform = keep(block.row_mask, cotangent.sum_exp_others), cotangent.smoothing_sum
    unfinished = Gradient(matrix, factor)
    gradient = with_entries(block, unfinished, row.sums, block.label, at_target)
    return gradient._replace(uniform=None if uniform is None else keep(block.row_mask, uniform))


def with_entries(
    block: Block, gradient: Gradient, sums: Sums, columns: Array, entries: Array
) -> Gradient:
    """`gradient`, with `entries` at those of a row's distinct `columns` that the block holds."""
    matrix, factor, _ = gradient
    assert factor is not None and sums.sum_exp_others is not None
    largest = abs(keep(stats.holds(block, columns), entries)).max(1, keepdims=True)
    if matrix.dtype == jnp.float16:  # It lacks the range for the floor below, so it is rescaled.
        divisor = float16_divisor(jnp.maximum(largest, abs(factor) * 2.0**15))
        matrix, factor = (matrix * (factor / divisor)).astype(matrix.dtype), divisor
    # The entries are divided by the factor. That is 0 if the loss reads no other class, or in a
    # shard whose logits lie far below the row's maximum, so it gets a floor. A tiny cotangent needs
    # a higher floor, which must add less to the other classes than the entries' own rounding.
    others = jnp.maximum(sums.sum_exp_others * (1 if block.scale is None else block.scale), 1)
    unnoticed = largest * (float(jnp.finfo(matrix.dtype).eps) / 256) / others
    least = jnp.maximum(largest / _LARGEST_ENTRY, jnp.minimum(unnoticed, _SAFE_FACTOR))
    least = keep(largest > 0, jnp.maximum(least, jnp.finfo(factor.dtype).tiny))
    factor = jnp.where(abs(factor) < least, least, factor)
    return Gradient(stats.put(block, matrix, columns, divide(entries, factor)), factor)
