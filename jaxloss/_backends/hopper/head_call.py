"""Calls the fused head's kernel for a tile's statistics, exponentials or gradient.

Each function takes a block whose values are a `Product`, which the kernel multiplies out in
registers. Nothing here is differentiated.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends import scaled_exp
from jaxloss._backends.hopper.common import Results, defer
from jaxloss._backends.hopper.head_types import ALIGNMENTS, Request
from jaxloss._backends.hopper.partials import complete, conclude
from jaxloss._backends.scaled_exp import Exponentials
from jaxloss._backends.xla_gpu import gradient
from jaxloss._math import stats
from jaxloss._math.stats import Block, Form, RowStats, Sums, keep
from jaxloss._sharding.axes import vary_alike
from jaxloss._sharding.layout import shown_sharding

# How far a row's largest exponent, `scale * (score - shift)`, may lie below and above 0 for a
# guessed shift to be accepted. See `HeadKernel.exponentials`.
_MOST_LAG, _MOST_LEAD = 0.5, math.log(scaled_exp.LARGEST_SUM)


@dataclasses.dataclass(frozen=True)
class HeadKernel:
    implementation: str | None
    class_axis: int
    sharded: bool  # Whether other devices hold some of the classes.

    def copies(self, weight: Array) -> bool:
        """Whether the kernel needs a cast or padded copy of `weight`."""
        return weight.dtype != jnp.bfloat16 or any(
            size % multiple
            for size, multiple in zip(weight.shape, ALIGNMENTS[self.class_axis], strict=True)
        )

    def statistics(self, block: Block) -> RowStats:
        return _conclude(block, self._call(block).rows)

    def exponentials(self, block: Block) -> Exponentials:
        """`scaled_exp.exponentials` by the kernel, which also finds each row's largest logit."""

        @jax.jit  # Lowered once for both attempts.
        def attempt(largest: Array) -> tuple[Exponentials, Array]:
            shift = gradient.masked_shift(block, stats.shift_for(largest, block.form))
            rows, unfinished = self._call(block, shift)
            row = _conclude(block, rows)._replace(target_logit=rows.target_logit)
            return Exponentials(row, unfinished), rows.top

        first, top = attempt(self._guess(block))
        # XLA computes the guess, and may round it differently from the kernel's logits. For large
        # logits that matters, so the shift is checked against the kernel's maximum on both sides. A
        # shift more than `_MOST_LAG` above it makes the row's total of exponentials small, which
        # the loss does not allow for. A shift more than `_MOST_LEAD` below it makes one exponential
        # exceed `LARGEST_SUM`. That may be the target's, which is not in the sum that `settle`
        # checks.
        form, scale = block.form, block.scale
        lead = stats.distance_from(first.row.shift, stats.shift_for(top, form), scale, form.steep)
        lead = stats.exponent(lead, scale)
        astray = keep(block.row_mask, (lead < -_MOST_LAG) | (lead > _MOST_LEAD), False)
        return scaled_exp.settle(first, lambda: attempt(top)[0], astray.any())

    def gradient(self, block: Block, row: RowStats, cotangent: Sums) -> Array:
        """The gradient in the block's values, in the type of the matmul's operands."""
        shift = gradient.masked_shift(block, row.shift)
        return self._call(block, shift, gradient.masked_cotangent(block, cotangent)).matrix

    def _guess(self, block: Block) -> Array:
        """A logit near the top of each row, computed without the full matmul.

        With classes on the weight's axis 0, it is the logit of the row's label. On axis 1,
        gathering a column for each row would cost a tenth of the step, so it is the row's largest
        logit among the labels of the first `SAMPLE` tokens. A shard may lack a row's label, so
        sharded classes use that sample on axis 0 as well.
        """
        product, axis, label = block.values, self.class_axis, block.label
        hidden, weight, bias = product.hidden, product.weight, product.bias
        assert label is not None
        has_target = stats.holds(block, label)

        def vectors(column: Array) -> Array:
            at = (slice(None), column) if axis else column
            found = weight.at[at].get(mode="clip", out_sharding=shown_sharding(hidden))
            return found.T if axis else found

        def biased(logits: Array, column: Array) -> Array:
            return logits if bias is None else logits + stats.look_up(bias[0], column)

        guesses = []
        if not axis:
            chosen = vectors(keep(has_target, label)[:, 0])
            terms = hidden.astype(block.dtype) * chosen.astype(block.dtype)
            guesses.append(keep(has_target, biased(terms.sum(1, keepdims=True), label), -jnp.inf))
        if axis or self.sharded:
            spare = jnp.minimum(stats.columns(label, 0), weight.shape[axis] - 1)
            few = jnp.where(has_target, label, spare)[: scaled_exp.SAMPLE].T
            sample = lax.dot(
                hidden, vectors(few[0]).T, precision="default", preferred_element_type=block.dtype
            )
            class_mask = (
                None if block.class_mask is None else stats.look_up(block.class_mask[0], few)
            )
            guesses.append(keep(class_mask, biased(sample, few), -jnp.inf).max(1, keepdims=True))
        return functools.reduce(jnp.maximum, guesses)

    def _call(self, block: Block, shift: Any = None, d_sums: Any = None) -> Any:
        row_mask, class_mask, form = block.row_mask, block.class_mask, block.form
        assert row_mask is not None
        tokens: Any = jnp.int32(len(row_mask))
        if shift is None:  # Trailing ignored rows can be skipped, unless a matrix is written.
            tokens = keep(row_mask, 1 + stats.columns(row_mask, 0)).max()
        class_range = None
        if class_mask is not None:
            first = lax.argmax(class_mask.ravel(), 0, jnp.int32)
            class_range = first, first + class_mask.sum(dtype=jnp.int32)
        product = block.values
        factors = product.hidden, product.weight, product.bias
        inputs = Request(block.label, *factors, block.scale, tokens, class_range, shift, d_sums)
        inputs = vary_alike(inputs)
        rows = None
        if d_sums is None:
            rows = jax.tree.map(lambda x: (inputs.label, x.dtype), inputs.empty_row(form))
        matrix = inputs.label, product.hidden.dtype, product.shape[1]
        wanted = Results(rows, None if shift is None else matrix)
        kernel = functools.partial(_kernel, form, self.class_axis)
        return defer(self.implementation, kernel, wanted, inputs, rank=2)


def _conclude(block: Block, rows: RowStats) -> RowStats:
    return complete(block, conclude(block.form, rows, block.scale))


def _kernel(form: Form, class_axis: int, wanted: Results, inputs: Request) -> Results:
    from jaxloss._backends.hopper import head_kernel

    return head_kernel.run(form, class_axis, wanted, inputs)
