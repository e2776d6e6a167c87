"""A block's sums and gradient from one pass, for a gradient that goes into matrix products.

Without smoothing, the gradient off the pivot is `exp(power)` times one factor for each row. The
exponentials can be stored while they are summed, and the products can apply the factor to their
small operands. That needs a shift before the maximum is known, and the range of bfloat16.
Nothing here is differentiated.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.xla_gpu.gradient import gradient
from jaxloss._math import stats
from jaxloss._math.numerics import divide
from jaxloss._math.stats import Block, Frame, Sums, keep
from jaxloss._sharding.axes import vary_alike

SAMPLE = 128
LARGEST_SUM = 2.0**60  # Its inverse, times a hidden state, must not flush to zero.


class Exponentials(NamedTuple):
    frame: Frame
    sums: Sums
    unfinished: Array  # The bfloat16 gradient for a cotangent of 1 on `sum_exp_others` alone.
    at_label: Array  # The logit, if the block holds it.


def exponentials(block: Block) -> Exponentials:
    """For a block typed by `vary_alike`.

    The shift is the largest of the label's logit and a few others. If a row's maximum lies far
    above that, the pass runs again with the maxima.
    """
    form = block.form
    assert block.label is not None and form.axis == 1
    argmax = stats.find_argmax(block.values, block) if form.wants_argmax else None
    at_label = stats.pick(block.values, block.label, 1)

    def largest_of(count: int | None) -> Array:
        values, class_mask = jax.tree.map(lambda x: x[:, :count], (block.values, block.class_mask))
        return keep(class_mask, values, -jnp.inf).max(1, keepdims=True)

    def attempt(largest: Array) -> Exponentials:
        frame = Frame(
            keep(block.row_mask, stats.shift_for(largest, form)), block.label, argmax, None
        )
        sums = stats.block_sums(block, frame, masked=False)
        unit = Sums(sum_exp_others=jnp.ones_like(largest), shifted_target=jnp.zeros_like(largest))
        unfinished = gradient(None, block, frame, unit).astype(jnp.bfloat16)
        return Exponentials(frame, sums, unfinished, at_label)

    if argmax is not None:
        return attempt(argmax.value)
    guess = keep(stats.holds(block, block.label), at_label, -jnp.inf)
    first = attempt(jnp.maximum(largest_of(SAMPLE), guess))
    return settle(first, lambda: attempt(largest_of(None)))


def settle(
    first: Exponentials, again: Callable[[], Exponentials], astray: Array | bool = False
) -> Exponentials:
    """`first`, unless its sums overflow or it is known to be `astray`."""
    assert first.sums.sum_exp_others is not None
    fails = (first.sums.sum_exp_others > LARGEST_SUM).any() | astray
    # A loop of at most one step works in place, where a `cond` would copy the exponentials.
    return lax.while_loop(
        lambda state: state[1], lambda _: (again(), jnp.zeros_like(fails)), (first, fails)
    )[0]


def factor_gradient(block: Block, found: Exponentials, cotangent: Sums) -> tuple[Array, Array]:
    """A matrix and a factor for each row, whose product is the gradient for `cotangent`."""
    assert (
        block.label is not None
        and cotangent.sum_exp_others is not None
        and cotangent.shifted_target is not None
    )
    has_target, unfinished = stats.holds(block, block.label), found.unfinished
    value, _ = vary_alike((keep(has_target, found.at_label), cotangent))
    at_target = stats.through_score(value, block.form, keep(has_target, cotangent.shifted_target))
    # A shard far below the maximum has a factor of 0, and may yet hold the pivot.
    least = abs(at_target) / LARGEST_SUM**1.25
    factor = keep(block.row_mask, cotangent.sum_exp_others)
    factor = jnp.where(abs(factor) < least, least, factor)
    rows, column = (
        jnp.arange(has_target.shape[0]),
        keep(has_target, block.label, unfinished.shape[1])[:, 0],
    )
    entries = divide(at_target, factor)[:, 0].astype(unfinished.dtype)
    return unfinished.at[rows, column].set(entries, mode="drop", unique_indices=True), factor
