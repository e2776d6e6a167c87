"""The fused head on a Hopper GPU: a kernel that forms a tile's logits, and the gradients' matmuls.

The kernels multiply a `Head` out in registers. They skip blocks of rows that do not count, whose
part of a matrix may then hold anything, and the gradients' matmuls skip those that are not live.
For a backward pass they keep exponentials where `scaled_exp` applies, and otherwise `half_logits`.
With nothing kept, the kernel computes the gradient as it forms the logits again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.base import Result, Save, lacks
from jaxloss._backends.hopper import head_planner
from jaxloss._backends.hopper.common import Written, defer, kernel_declines, on_cuda
from jaxloss._backends.hopper.head_types import (
    NO_STATISTICS,
    HiddenRequest,
    Request,
    WeightRequest,
    Writes,
    most_planes,
)
from jaxloss._backends.hopper.partials import complete, conclude
from jaxloss._backends.planner import ALIGNMENT, HARDWARE, Planner, Sizes
from jaxloss._backends.xla import gradient, half_logits
from jaxloss._backends.xla.head import Saved, XlaHead, from_logits, in_range
from jaxloss._checks import MOSAIC_GPU, cannot_run
from jaxloss._jax.mapped import largest_over_examples
from jaxloss._math import scaled_exp, stats
from jaxloss._math.head import Gradient, Head, Matmuls, WeightSum
from jaxloss._math.options import Options
from jaxloss._math.selection import take_rows
from jaxloss._math.stats import Block, Form, RowStats, Sums, Want, keep
from jaxloss._math.tile import Tile
from jaxloss._sharding.axes import vary_alike
from jaxloss.typing import Implementation

_FEWEST_TOKENS, _FEWEST_CLASSES = 512, 1024
_ABILITIES = scaled_exp.ABILITIES | Want.SMOOTHING | Want.ENTROPY | Want.WHOLE_ROWS
# A second attempt costs the kernel a matmul, so it accepts a larger `sum_exp_others` from a guessed
# shift than XLA does. A cotangent of 1e-20 over this is still a normal number, and the headroom
# keeps its product with a hidden state from flushing to 0.
_LARGEST_SUM, _HEADROOM = 2.0**59, 2.0**32
# How far a row's largest exponent, `scale * (score - shift)`, may lie below and above 0 for a
# guessed shift to be accepted. See `_is_astray`.
_MOST_LAG, _MOST_LEAD = 0.5, math.log(_LARGEST_SUM)
_SMALL_SUM = 2.0**20  # Beside a `sum_exp_others` below this, the target may lead by any amount.


@dataclasses.dataclass(frozen=True)
class HopperHead(XlaHead):
    """A `HeadBackend`. It takes from XLA's the gradients of the bias and the adapter."""

    name: ClassVar[str] = MOSAIC_GPU

    def declines(self, tile: Tile) -> str | None:
        (tokens, classes), options, slower = tile.head.shape, tile.options, None
        if isinstance(tokens, int) and (tokens < _FEWEST_TOKENS or classes < _FEWEST_CLASSES):
            slower = f"is slower below {_FEWEST_TOKENS} tokens or {_FEWEST_CLASSES} classes"
        cannot = _cannot(options, tuple(x.matmuls for x in tile.heads))
        hidden = tile.head.hidden.astype(tile.head.matmuls.dtype)
        return kernel_declines(options.implementation, hidden, tokens * classes, cannot, slower)

    def planner(self, sizes: Sizes) -> Planner:
        scales = not sizes.whole_rows and _scales(sizes.matmuls[0], sizes.form)
        return head_planner.HopperPlanner(sizes, HARDWARE["accelerator"], skips_chunks=scales)

    def forward(self, tile: Tile, save: Save) -> tuple[RowStats, Any]:
        block, asked = tile.block(tile.head), tile.options.implementation
        if save is Save.NOTHING:
            return _statistics(block, _launch(asked, block, "sums").rows), self.empty
        if _scales(tile.head.matmuls, tile.options.form):
            return _exponentials(tile)
        code = half_logits.code_for(block)
        rows, matrix, offsets = _launch(asked, block, "half_logits", code=code)
        return _statistics(block, rows), Saved(None, matrix, offsets)

    def backward(
        self, tile: Tile, row: RowStats, d_sums: Sums, saved: Any, need: Head, into: WeightSum
    ) -> Head:
        block = tile.block(tile.head)
        if saved.exponentials is not None:
            return super().backward(tile, row, d_sums, saved, need, into)
        by_row, d_sums = in_range(block, row, d_sums)
        if saved.logits is None:
            shift = gradient.masked_shift(block, row.shift)
            d_sums = gradient.masked_cotangent(block, d_sums)
            asked = tile.options.implementation
            matrix = _launch(asked, block, "gradient", shift=shift, d_sums=d_sums).matrix
        else:
            # XLA would not write over one of a kernel's several results, and so would hold a
            # second matrix. A loop of at most one step works in place.
            steps = largest_over_examples(tile.rows.row_mask.any().astype(jnp.int32))
            step = functools.partial(from_logits, block, row, d_sums, saved.offsets)
            matrix = lax.fori_loop(jnp.zeros_like(steps), steps, lambda _, x: step(x), saved.logits)
        return self.pull_back(tile, Gradient(matrix, by_row), need, into)

    def logits(self, tile: Tile, *, measured: bool) -> tuple[Array, RowStats | None]:
        block, asked = tile.block(tile.head), tile.options.implementation
        rows, logits, _ = _launch(asked, block, "logits" if measured else "only_logits")
        return logits, _statistics(block, rows)._replace(target_logit=None) if measured else None

    def where_it_runs(
        self, tile: Tile, own: Callable[[], Result], portable: Callable[[], Result]
    ) -> Result:
        return on_cuda(tile.options.implementation, tile.head.hidden, own, portable)

    def _two_matmuls(
        self, tile: Tile, head: Head, d_logits: Any, needed: tuple[bool, bool], into: WeightSum
    ) -> tuple[Any, Any]:
        (matrix, by_row, uniform), matmuls = d_logits, head.matmuls
        hidden, weight, d_hidden, d_weight = head.hidden, head.weight, None, None
        run = functools.partial(defer, tile.options.implementation, rank=2)
        live = tile.rows.row_mask if tile.rows.live is None else tile.rows.live
        if needed[0]:
            inputs: Any = vary_alike(HiddenRequest(matrix, weight, live))
            like: Any = inputs.matrix, jnp.float32, hidden.shape[1]
            d_hidden = run(functools.partial(_hidden_gradient, matmuls.class_axis), like, inputs)
            d_hidden = d_hidden if by_row is None else d_hidden * by_row
            if uniform is not None:
                d_hidden += uniform * head.summed_over_classes()
            if (
                most_planes(*hidden.shape) > 1
            ):  # They are to be gone before `d_weight` is allocated.
                d_hidden, live = lax.optimization_barrier((d_hidden, live))
        if needed[1]:
            outer = None
            if uniform is not None:
                ones = keep(tile.columns.class_mask, jnp.ones((1, matrix.shape[1]), jnp.float32))
                outer = ones, (uniform * hidden.astype(jnp.float32)).sum(0, keepdims=True)
            if by_row is None or matmuls.dtype == jnp.float16:
                scaled, factor = matmuls.scaled_rows(hidden, by_row)
            else:  # The barrier keeps XLA from applying the constant last.
                raised = lax.optimization_barrier(by_row * _HEADROOM)
                scaled, factor = matmuls.scaled_rows(hidden, raised)[0], jnp.float32(1 / _HEADROOM)
            inputs = WeightRequest(matrix, scaled, live, factor, outer, into.total, into.is_first)
            inputs = vary_alike(inputs)
            like = inputs.matrix, into.dtype, *weight.shape
            d_weight = run(functools.partial(_weight_gradient, matmuls.class_axis), like, inputs)
        return d_hidden, d_weight


def check_named(options: Options, matmuls: tuple[Matmuls, ...]) -> None:
    """Raises if the kernel was asked for, and can take these arguments on no device."""
    if options.implementation == MOSAIC_GPU and (reason := _cannot(options, matmuls)):
        raise cannot_run(reason)


def _cannot(options: Options, matmuls: tuple[Matmuls, ...]) -> str | None:
    reason = lacks(_ABILITIES, options.wants)
    precision = None if matmuls[0].precision_is_ambient else matmuls[0].precision
    try:
        for each in precision if isinstance(precision, tuple) else [precision]:
            lax.Precision(each)  # All of these are alike in half precision.
    except ValueError:
        reason = reason or f"has one algorithm for its matmuls, got precision={precision!r}"
    for each in matmuls:
        if each.dtype not in (jnp.bfloat16, jnp.float16):
            reason = reason or f"takes bfloat16 or float16 hidden states, got {each.dtype} matmuls"
        if (asked := each.logits_dtype) != jnp.float32:
            reason = reason or f"keeps the logits in float32, but they are asked for in {asked}"
    return reason


def _scales(matmuls: Matmuls, form: Form) -> bool:
    """Whether `scaled_exp` applies. Without a soft-cap, the matmuls can add smoothing's part."""
    adds = Want.SMOOTHING if form.softcap is None else Want(0)
    return scaled_exp.applies(matmuls, form.wants & ~adds)


def _exponentials(tile: Tile) -> tuple[RowStats, Saved]:
    """`scaled_exp.exponentials` by the kernel, which also finds each row's largest logit."""
    block, asked = tile.block(tile.head), tile.options.implementation

    def attempt(block: Block, largest: Array) -> tuple[RowStats, Array]:
        shift = gradient.masked_shift(block, stats.shift_for(largest, block.form))
        rows, matrix, _ = _launch(asked, block, "exponentials", shift=shift)
        return _statistics(block, rows)._replace(top=rows.top), matrix

    row, _ = found = attempt(block, _guess(block, bool(tile.options.vocab_axes)))
    assert row.top is not None
    astray, top = tile.rows.row_mask & _is_astray(block, row, row.top), row.top
    row, matrix = scaled_exp.repaired(
        block, found, astray, lambda some, at: attempt(some, take_rows(at, top)), ALIGNMENT
    )
    return row._replace(top=None), Saved(matrix)


def _guess(block: Block, sharded: bool) -> Array:
    """A logit near the top of each row, computed without the full matmul.

    With classes on the weight's axis 0, it is the logit of the row's label. On axis 1,
    gathering a column for each row would cost a tenth of the step, so it is the row's largest
    logit among the labels of the first `SAMPLE` tokens. A shard may lack a row's label, so
    sharded classes use that sample on axis 0 as well.
    """
    head, axis, label = block.values, block.values.matmuls.class_axis, block.label
    hidden, weight, bias = head.hidden, head.weight, head.bias
    assert label is not None
    has_target = stats.holds(block, label)

    def biased(logits: Array, column: Array) -> Array:
        """Adds the logits' other parts at `column`: one for each row, or a row of them."""
        if head.adapter is not None:
            low_rank, b = head.low_rank(), head.adapter[1]
            if column.shape[1] == 1:
                logits += (low_rank * stats.look_up(b.T, column[:, 0])).sum(1, keepdims=True)
            else:
                logits += head.matmuls.wide_dot(low_rank, stats.look_up(b.T, column[0]).T)
        return logits if bias is None else logits + stats.look_up(bias[0], column)

    guesses = []
    if not axis:
        chosen = head.vectors(keep(has_target, label)[:, 0])
        terms = hidden.astype(block.dtype) * chosen.astype(block.dtype)
        guesses.append(keep(has_target, biased(terms.sum(1, keepdims=True), label), -jnp.inf))
    if axis or sharded:
        spare = jnp.minimum(stats.columns(label, 0), weight.shape[axis] - 1)
        few = jnp.where(has_target, label, spare)[: scaled_exp.SAMPLE].T
        sample = lax.dot(
            hidden,
            head.vectors(few[0]).T,
            precision="default",
            preferred_element_type=block.dtype,
        )
        class_mask = None if block.class_mask is None else stats.look_up(block.class_mask[0], few)
        guesses.append(keep(class_mask, biased(sample, few), -jnp.inf).max(1, keepdims=True))
    return functools.reduce(jnp.maximum, guesses)


def _more_features(head: Head) -> tuple[Array, Array] | None:
    """The adapter as operands of the matmul.

    `hidden @ a` goes in twice, as its rounded value and as what the rounding left over. So the
    logits keep their accuracy, and up to rank 32 that takes no more steps.
    """
    if head.adapter is None:
        return None
    low_rank, b, matmuls = head.low_rank(), head.adapter[1], head.matmuls
    rounded = matmuls.as_operand(low_rank)
    hidden, b = jnp.concatenate([rounded, low_rank - rounded], 1), jnp.concatenate([b, b])
    return hidden.astype(matmuls.dtype), (b if matmuls.class_axis else b.T).astype(matmuls.dtype)


def _launch(asked: Implementation | None, block: Block, writes: Writes, **given: Any) -> Any:
    class_mask, form, class_range = block.class_mask, block.form, None
    if class_mask is not None:
        first = lax.argmax(class_mask.ravel(), 0, jnp.int32)
        class_range = first, first + class_mask.sum(dtype=jnp.int32)
    head = block.values
    assert block.label is not None
    factors = head.hidden, head.weight, head.bias, _more_features(head)
    inputs = Request(block.label, *factors, block.scale, block.row_mask, class_range)
    inputs = vary_alike(inputs._replace(**given))
    label, classes = inputs.label, head.shape[1]
    rows = jax.tree.map(lambda x: (label, x.dtype), inputs.empty_row(form))
    wanted = Written(
        None if writes in NO_STATISTICS else rows,
        None if writes == "sums" else (label, inputs.matrix_dtype(writes), classes),
        (label, block.dtype, -(-classes // half_logits.GROUP)) if inputs.code else None,
    )
    kernel = functools.partial(_kernel, form, head.matmuls.class_axis, writes)
    return defer(asked, kernel, wanted, inputs, rank=2)


def _is_astray(block: Block, row: RowStats, top: Array) -> Array:
    """The rows whose guessed shift lies too far from `top`, their largest logit.

    XLA computes the guess, and may round it differently from the kernel's logits. For large logits
    that matters, so the shift is checked on both sides. A shift more than `_MOST_LAG` above the
    maximum makes the row's total of exponentials small, which the loss does not allow for. A shift
    more than `_MOST_LEAD` below it makes one exponential exceed `_LARGEST_SUM`.

    In a confident row that is the target's, which is never formed. It only makes the row's factor
    small, and if that flushes to 0, the entries that are lost lie below `sum_exp_others` times the
    smallest float32. So such a row needs no second attempt while that sum is small.
    """
    form, scale = block.form, block.scale
    lead = stats.distance_from(
        row.shift, stats.shift_for(top, form), scale, form.needs_tanh_tie_fix
    )
    lead = stats.exponent(lead, scale)
    assert row.sums.sum_exp_others is not None
    largest = jnp.where(lead > _MOST_LEAD, _SMALL_SUM, _LARGEST_SUM)
    return (lead < -_MOST_LAG) | (row.sums.sum_exp_others > largest)


def _statistics(block: Block, rows: RowStats) -> RowStats:
    row = complete(block, conclude(block.form, rows, block.scale))
    return row._replace(target_logit=rows.target_logit)


def _kernel(form: Form, class_axis: int, writes: Writes, wanted: Written, inputs: Any) -> Written:
    from jaxloss._backends.hopper import head_kernel

    return head_kernel.run(form, class_axis, writes, wanted, inputs)


def _hidden_gradient(class_axis: int, _: Any, inputs: HiddenRequest) -> Array:
    from jaxloss._backends.hopper import gradient_matmul

    return gradient_matmul.hidden_gradient(class_axis, inputs)


def _weight_gradient(class_axis: int, wanted: Any, inputs: WeightRequest) -> Array:
    from jaxloss._backends.hopper import gradient_matmul

    return gradient_matmul.weight_gradient(class_axis, wanted.dtype, inputs)
