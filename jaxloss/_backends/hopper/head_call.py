"""Calls the fused head's kernels: the one that forms a tile's logits, and the gradients' matmuls.

Each function takes a block whose values are a `Product`, which the kernel multiplies out in
registers. The rows that count come first. The kernels skip the others, whose part of a matrix may
then hold anything, and no call waits for the host. Nothing here is differentiated.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends import half_logits, scaled_exp
from jaxloss._backends.hopper.common import Results, defer
from jaxloss._backends.hopper.head_types import (
    ALIGNMENTS,
    NO_STATISTICS,
    HiddenRequest,
    Request,
    WeightRequest,
    Writes,
)
from jaxloss._backends.hopper.partials import complete, conclude
from jaxloss._backends.scaled_exp import Exponentials
from jaxloss._backends.xla_gpu import gradient
from jaxloss._math import stats
from jaxloss._math.product import Gradient, Matmuls, Product, WeightSum
from jaxloss._math.stats import Block, Form, RowStats, Sums, keep
from jaxloss._sharding.axes import vary_alike, zeros_as

# A second attempt costs the kernel a matmul, so it accepts a larger `sum_exp_others` from a guessed
# shift than XLA does. A cotangent of 1e-20 over this is still a normal number, and the headroom
# keeps its product with a hidden state from flushing to 0.
_LARGEST_SUM, _HEADROOM = 2.0**59, 2.0**32
# How far a row's largest exponent, `scale * (score - shift)`, may lie below and above 0 for a
# guessed shift to be accepted. See `_is_astray`.
_MOST_LAG, _MOST_LEAD = 0.5, math.log(_LARGEST_SUM)


@dataclasses.dataclass(frozen=True)
class HeadKernel:
    implementation: str | None
    sharded: bool  # Whether other devices hold some of the classes.

    def copies(self, weight: Array, matmuls: Matmuls) -> bool:
        """Whether the kernel needs a cast or padded copy of `weight`."""
        return weight.dtype != matmuls.dtype or any(
            size % multiple
            for size, multiple in zip(weight.shape, ALIGNMENTS[matmuls.class_axis], strict=True)
        )

    def statistics(self, block: Block) -> RowStats:
        return _conclude(block, self._call("sums", block).rows)

    def logits(self, block: Block) -> tuple[RowStats, Array]:
        rows, matrix, _ = self._call("logits", block)
        return _conclude(block, rows), matrix

    def only_logits(self, block: Block) -> Array:
        return self._call("only_logits", block).matrix

    def half_logits(self, block: Block) -> tuple[RowStats, Array, Array]:
        """The statistics, and the results of `half_logits.compress`."""
        rows, matrix, offsets = self._call("half_logits", block, code=half_logits.code_for(block))
        return _conclude(block, rows), matrix, offsets

    def exponentials(self, block: Block) -> Exponentials:
        """`scaled_exp.exponentials` by the kernel, which also finds each row's largest logit.

        The second attempt always runs, and usually finds no rows to compute. For the neighbours of
        a row that went astray, it writes the same entries again.
        """

        def attempt(state: Any, _: None) -> Any:
            largest, needed, matrix = state
            shift = gradient.masked_shift(block, stats.shift_for(largest, block.form))
            given = {"needed": needed, "shift": shift, "matrix": matrix}
            rows, matrix, _ = self._call("exponentials", block, **given)
            row = _conclude(block, rows)
            astray = needed & _is_astray(block, row, rows.top)
            return (jnp.where(astray, rows.top, largest), astray, matrix), (row, astray)

        blank = zeros_as(jax.typeof(block.values.hidden), block.values.shape, filled=False)
        start = vary_alike((self._guess(block), block.row_mask, blank))
        (_, _, matrix), (rows, astray) = lax.scan(attempt, start, length=2)
        return Exponentials(jax.tree.map(lambda x: jnp.where(astray[0], x[1], x[0]), rows), matrix)

    def gradient(self, block: Block, row: RowStats, cotangent: Sums) -> Array:
        """The gradient in the block's values, in the type of the matmul's operands."""
        shift = gradient.masked_shift(block, row.shift)
        d_sums = gradient.masked_cotangent(block, cotangent)
        return self._call("gradient", block, shift=shift, d_sums=d_sums).matrix

    def pull_back(
        self,
        product: Product,
        d_logits: Gradient,
        count: Array,
        wanted: tuple[bool, bool],
        into: WeightSum,
        class_mask: Array | None,
    ) -> tuple[Array | None, Array | None]:
        """`Matmuls.pull_back` for the first `count` rows, which also adds `into.total`."""
        (matrix, by_row, uniform), matmuls = d_logits, product.matmuls
        hidden, weight, d_hidden, d_weight = product.hidden, product.weight, None, None
        if wanted[0]:
            inputs: Any = vary_alike(HiddenRequest(matrix, weight, count))
            like: Any = inputs.matrix, jnp.float32, hidden.shape[1]
            kernel = functools.partial(_hidden_gradient, matmuls.class_axis)
            d_hidden = defer(self.implementation, kernel, like, inputs, rank=2)
            d_hidden = d_hidden if by_row is None else d_hidden * by_row
            if uniform is not None:
                d_hidden += uniform * product.summed_over_classes()
            # With this order, the temporaries above are gone before the larger result is allocated.
            d_hidden, hidden = lax.optimization_barrier((d_hidden, hidden))
        if wanted[1]:
            outer = None
            if uniform is not None:
                ones = keep(class_mask, jnp.ones((1, matrix.shape[1]), jnp.float32))
                outer = ones, (uniform * hidden.astype(jnp.float32)).sum(0, keepdims=True)
            if by_row is None or matmuls.dtype == jnp.float16:
                scaled, factor = matmuls.scaled_rows(hidden, by_row)
            else:  # The barrier keeps XLA from applying the constant last.
                raised = lax.optimization_barrier(by_row * _HEADROOM)
                scaled, factor = matmuls.scaled_rows(hidden, raised)[0], jnp.float32(1 / _HEADROOM)
            inputs = WeightRequest(matrix, scaled, count, factor, outer, into.total, into.is_first)
            inputs = vary_alike(inputs)
            like = inputs.matrix, into.dtype, *weight.shape
            kernel = functools.partial(_weight_gradient, matmuls.class_axis)
            d_weight = defer(self.implementation, kernel, like, inputs, rank=2)
        return d_hidden, d_weight

    def _guess(self, block: Block) -> Array:
        """A logit near the top of each row, computed without the full matmul.

        With classes on the weight's axis 0, it is the logit of the row's label. On axis 1,
        gathering a column for each row would cost a tenth of the step, so it is the row's largest
        logit among the labels of the first `SAMPLE` tokens. A shard may lack a row's label, so
        sharded classes use that sample on axis 0 as well.
        """
        product, axis, label = block.values, block.values.matmuls.class_axis, block.label
        hidden, weight, bias = product.hidden, product.weight, product.bias
        assert label is not None
        has_target = stats.holds(block, label)

        def biased(logits: Array, column: Array) -> Array:
            """Adds the logits' other parts at `column`: one for each row, or a row of them."""
            if product.adapter is not None:
                low_rank, b = product.adapter
                if column.shape[1] == 1:
                    logits += (low_rank * stats.look_up(b.T, column[:, 0])).sum(1, keepdims=True)
                else:
                    logits += product.matmuls.wide_dot(low_rank, stats.look_up(b.T, column[0]).T)
            return logits if bias is None else logits + stats.look_up(bias[0], column)

        guesses = []
        if not axis:
            chosen = product.vectors(keep(has_target, label)[:, 0])
            terms = hidden.astype(block.dtype) * chosen.astype(block.dtype)
            guesses.append(keep(has_target, biased(terms.sum(1, keepdims=True), label), -jnp.inf))
        if axis or self.sharded:
            spare = jnp.minimum(stats.columns(label, 0), weight.shape[axis] - 1)
            few = jnp.where(has_target, label, spare)[: scaled_exp.SAMPLE].T
            sample = lax.dot(
                hidden,
                product.vectors(few[0]).T,
                precision="default",
                preferred_element_type=block.dtype,
            )
            class_mask = (
                None if block.class_mask is None else stats.look_up(block.class_mask[0], few)
            )
            guesses.append(keep(class_mask, biased(sample, few), -jnp.inf).max(1, keepdims=True))
        return functools.reduce(jnp.maximum, guesses)

    def _more_features(self, product: Product) -> tuple[Array, Array] | None:
        """The adapter as operands of the matmul.

        `hidden @ a` goes in twice, as its rounded value and as what the rounding left over. So the
        logits keep their accuracy, and up to rank 32 that takes no more steps.
        """
        if product.adapter is None:
            return None
        (low_rank, b), matmuls = product.adapter, product.matmuls
        rounded = matmuls.as_operand(low_rank)
        hidden, b = jnp.concatenate([rounded, low_rank - rounded], 1), jnp.concatenate([b, b])
        return hidden.astype(matmuls.dtype), (b if matmuls.class_axis else b.T).astype(
            matmuls.dtype
        )

    def _call(self, writes: Writes, block: Block, **given: Any) -> Any:
        class_mask, form, class_range = block.class_mask, block.form, None
        if class_mask is not None:
            first = lax.argmax(class_mask.ravel(), 0, jnp.int32)
            class_range = first, first + class_mask.sum(dtype=jnp.int32)
        product = block.values
        factors = product.hidden, product.weight, product.bias, self._more_features(product)
        inputs = Request(block.label, *factors, block.scale, block.row_mask, class_range)
        inputs = vary_alike(inputs._replace(**given))
        label, classes = inputs.label, product.shape[1]
        rows = jax.tree.map(lambda x: (label, x.dtype), inputs.empty_row(form))
        wanted = Results(
            None if writes in NO_STATISTICS else rows,
            None if writes == "sums" else (label, inputs.matrix_dtype(writes), classes),
            (label, block.dtype, -(-classes // half_logits.GROUP)) if inputs.code else None,
        )
        kernel = functools.partial(_kernel, form, product.matmuls.class_axis, writes)
        return defer(self.implementation, kernel, wanted, inputs, rank=2)


def _is_astray(block: Block, row: RowStats, top: Array) -> Array:
    """The rows whose guessed shift lies too far from `top`, their largest logit.

    XLA computes the guess, and may round it differently from the kernel's logits. For large logits
    that matters, so the shift is checked on both sides. A shift more than `_MOST_LAG` above the
    maximum makes the row's total of exponentials small, which the loss does not allow for. A shift
    more than `_MOST_LEAD` below it makes one exponential exceed `_LARGEST_SUM`. That may be the
    target's, which is not in `sum_exp_others`.
    """
    form, scale = block.form, block.scale
    lead = stats.distance_from(row.shift, stats.shift_for(top, form), scale, form.steep)
    lead = stats.exponent(lead, scale)
    assert row.sums.sum_exp_others is not None
    return (lead < -_MOST_LAG) | (lead > _MOST_LEAD) | (row.sums.sum_exp_others > _LARGEST_SUM)


def _conclude(block: Block, rows: RowStats) -> RowStats:
    row = complete(block, conclude(block.form, rows, block.scale))
    return row._replace(target_logit=rows.target_logit)


def _kernel(form: Form, class_axis: int, writes: Writes, wanted: Results, inputs: Any) -> Results:
    from jaxloss._backends.hopper import head_kernel

    return head_kernel.run(form, class_axis, writes, wanted, inputs)


def _hidden_gradient(class_axis: int, _: Any, inputs: HiddenRequest) -> Array:
    from jaxloss._backends.hopper import gradient_matmul

    return gradient_matmul.hidden_gradient(class_axis, inputs)


def _weight_gradient(class_axis: int, wanted: Any, inputs: WeightRequest) -> Array:
    from jaxloss._backends.hopper import gradient_matmul

    return gradient_matmul.weight_gradient(class_axis, wanted.dtype, inputs)
