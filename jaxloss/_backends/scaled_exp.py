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
    unfinished: Array  # The bfloat16 gradient for a cotangent of 1 on `rest` alone.
    at_label: Array  # The logit, if the block holds it.


def exponentials(block: Block) -> Exponentials:
    """For a block typed by `vary_alike`.

    The shift is the largest of the label's logit and a few others. If a row's maximum lies far
    above that, the pass runs again with the maxima.
    """
    form = block.form
    assert block.label is not None and form.axis == 1
    peak = stats.find_peak(block.values, block) if form.peaks else None
    at_label = stats.pick(block.values, block.label, 1)

    def largest_of(count: int | None) -> Array:
        values, real = jax.tree.map(lambda x: x[:, :count], (block.values, block.real))
        return keep(real, values, -jnp.inf).max(1, keepdims=True)

    def attempt(largest: Array) -> Exponentials:
        frame = Frame(keep(block.live, stats.shift_for(largest, form)), block.label, peak, None)
        sums = stats.block_sums(block, frame, masked=False)
        unit = Sums(rest=jnp.ones_like(largest), gap=jnp.zeros_like(largest))
        unfinished = gradient(None, block, frame, unit).astype(jnp.bfloat16)
        return Exponentials(frame, sums, unfinished, at_label)

    if peak is not None:
        return attempt(peak.value)
    guess = keep(stats.holds(block, block.label), at_label, -jnp.inf)
    first = attempt(jnp.maximum(largest_of(SAMPLE), guess))
    return settle(first, lambda: attempt(largest_of(None)))


def settle(
    first: Exponentials, again: Callable[[], Exponentials], astray: Array | bool = False
) -> Exponentials:
    """`first`, unless its sums overflow or it is known to be `astray`."""
    assert first.sums.rest is not None
    fails = (first.sums.rest > LARGEST_SUM).any() | astray
    # A loop of at most one step works in place, where a `cond` would copy the exponentials.
    return lax.while_loop(
        lambda state: state[1], lambda _: (again(), jnp.zeros_like(fails)), (first, fails)
    )[0]


def factor_gradient(block: Block, found: Exponentials, cotangent: Sums) -> tuple[Array, Array]:
    """A matrix and a factor for each row, whose product is the gradient for `cotangent`."""
    assert block.label is not None and cotangent.rest is not None and cotangent.gap is not None
    held, unfinished = stats.holds(block, block.label), found.unfinished
    value, _ = vary_alike((keep(held, found.at_label), cotangent))
    at_pivot = stats.through_score(value, block.form, keep(held, cotangent.gap))
    # A shard far below the maximum has a factor of 0, and may yet hold the pivot.
    least = abs(at_pivot) / LARGEST_SUM**1.25
    factor = keep(block.live, cotangent.rest)
    factor = jnp.where(abs(factor) < least, least, factor)
    rows, column = jnp.arange(held.shape[0]), keep(held, block.label, unfinished.shape[1])[:, 0]
    entries = divide(at_pivot, factor)[:, 0].astype(unfinished.dtype)
    return unfinished.at[rows, column].set(entries, mode="drop", unique_indices=True), factor
