"""The fused head in plain XLA: the back end of every device that has no kernel.

For its backward pass it keeps one of three matrices.

- Exponentials, where `scaled_exp` applies. The gradient then needs no pass over them.
- Otherwise the logits, which one elementwise pass turns into the gradient.
- `half_logits` in place of those, if they are kept for all chunks of half-precision matmuls.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._backends.base import Device, Result, Save
from jaxloss._backends.planner import Planner, Sizes
from jaxloss._backends.xla import dense, gradient, half_logits, head_planner, slabs
from jaxloss._jax.mapped import largest_over_examples
from jaxloss._math import scaled_exp, stats
from jaxloss._math.head import Gradient, Head, Matmuls, WeightSum, float16_divisor
from jaxloss._math.numerics import differentiated_as
from jaxloss._math.stats import Block, RowStats, Sums, keep
from jaxloss._math.tile import Tile
from jaxloss._sharding.axes import zeros_as

_FEWEST_EXPORTED = 2**25  # From this many logits, a CPU takes longer to run than to trace twice.


class Saved(NamedTuple):
    exponentials: Array | None = None
    logits: Array | None = None  # In 16 bits if there are `offsets`.
    offsets: Array | None = None


@dataclasses.dataclass(frozen=True)
class XlaHead:
    """A `HeadBackend`."""

    device: Device
    name: ClassVar[str] = "xla"
    empty: ClassVar[Any] = Saved()

    def declines(self, tile: Tile) -> str | None:
        return None

    def planner(self, sizes: Sizes) -> Planner:
        return head_planner.planner_for(self.device, sizes)

    def forward(self, tile: Tile, save: Save) -> tuple[RowStats, Any]:
        logits, dtype = tile.head.logits(), tile.head.matmuls.dtype
        block, briefly = tile.block(logits), save is Save.FOR_THIS_CHUNK
        if save is Save.NOTHING:
            return dense.measure(1, block), self.empty
        if scaled_exp.applies(tile.head.matmuls, block.form.wants):
            twice = self.device.platform == "gpu"
            row, matrix = scaled_exp.exponentials(block, self.row_sums, twice=twice)
            return row, Saved(matrix, logits if briefly else None)
        row = dense.measure(1, block)._replace(
            target_logit=stats.pick(block.values, block.label, 1)
        )
        if briefly or dtype.itemsize > 2:
            return row, Saved(None, logits)
        return row, Saved(None, *half_logits.compress(block, dtype))

    def backward(
        self, tile: Tile, row: RowStats, d_sums: Sums, saved: Any, need: Head, into: WeightSum
    ) -> Head:
        head, (exponentials, logits, offsets) = tile.head, saved
        block = tile.block(head)

        def unrounded(logits: Array) -> Array:
            return dense.values_gradient(None, tile.block(logits), row, d_sums)

        if exponentials is not None:
            d_logits = scaled_exp.factor_gradient(block, row, exponentials, d_sums)
        elif logits is not None and (offsets is not None or head.matmuls.dtype == np.float16):
            by_row, d_scaled = in_range(block, row, d_sums)
            d_logits = Gradient(from_logits(block, row, d_scaled, offsets, logits), by_row)
        else:
            logits = head.logits() if logits is None else logits
            return self.pull_back(tile, unrounded(logits), need, into)
        if logits is None or offsets is not None or not need.bias:
            return self.pull_back(tile, d_logits, need, into)
        d_head = self.pull_back(tile, d_logits, need.replace(bias=None), into)
        return d_head.replace(bias=unrounded(logits).sum(0, keepdims=True))

    def logits(self, tile: Tile, *, measured: bool) -> tuple[Array, RowStats | None]:
        logits = tile.head.logits()
        return logits, dense.measure(1, tile.block(logits)) if measured else None

    def row_sums(self, x: Array, *, strided: bool = False) -> Array:
        if self.device.platform == "tpu":
            return x.sum(1, keepdims=True)
        return slabs.row_sums(x, strided=strided)

    def pull_back(
        self, tile: Tile, d_logits: Gradient | Array, need: Head, into: WeightSum
    ) -> Head:
        """An array is rounded for the two large matmuls alone. A `Gradient` already has been."""
        head, class_mask = tile.head, tile.columns.class_mask
        needed = bool(need.hidden), bool(need.weight)
        d_hidden, d_weight = self._two_matmuls(tile, head, d_logits, needed, into)
        d_bias, d_adapter = None, need.adapter
        if need.bias:
            matrix, by_row, uniform = (
                d_logits if isinstance(d_logits, Gradient) else Gradient(d_logits)
            )
            matrix = keep(tile.rows.row_mask, matrix).astype(head.dtype)
            d_bias = (matrix if by_row is None else matrix * by_row).sum(0, keepdims=True)
            d_bias = keep(class_mask, d_bias if uniform is None else d_bias + uniform.sum())
        if head.adapter is not None and jax.tree.leaves((need.hidden, need.adapter)):
            through, d_adapter = self._through_adapter(tile, d_logits, need)
            d_hidden = None if d_hidden is None else d_hidden + through
        return head.replace(hidden=d_hidden, weight=d_weight, bias=d_bias, adapter=d_adapter)

    def where_it_runs(
        self, tile: Tile, own: Callable[[], Result], portable: Callable[[], Result]
    ) -> Result:
        """A large call on a CPU may be exported for an accelerator, which needs larger tiles."""
        tokens, classes = tile.head.shape
        large = not isinstance(tokens, int) or tokens * classes >= _FEWEST_EXPORTED
        if self.device.platform == "cpu" and large:
            return lax.platform_dependent(cpu=own, default=portable)
        return own()

    def _through_adapter(
        self, tile: Tile, d_logits: Gradient | Array, need: Head
    ) -> tuple[Any, Any]:
        """Its part of `d_hidden`, and its own gradient. `hidden @ a` and `b` form a small head."""
        head, dot = tile.head, tile.head.matmuls.wide_dot
        assert head.adapter is not None and need.adapter is not None
        (a, b), (of_a, of_b) = head.adapter, need.adapter
        matmuls = head.matmuls if isinstance(d_logits, Gradient) else head.matmuls.wide
        low_rank, table = (x.astype(matmuls.dtype) for x in (head.low_rank(), b.T))
        small = Head(low_rank, table, None, None, dataclasses.replace(matmuls, class_axis=0))
        needed = bool(need.hidden or of_a), bool(of_b)
        d_low_rank, d_b = self._two_matmuls(tile, small, d_logits, needed, WeightSum(head.dtype))
        if d_low_rank is not None:  # A kernel leaves anything in the rows that it skips.
            d_low_rank = keep(tile.rows.row_mask, d_low_rank)
        d_a = dot(head.hidden.T, d_low_rank) if of_a else None
        d_b = keep(tile.columns.class_mask, d_b.T) if of_b else None
        return dot(d_low_rank, a.T) if need.hidden else None, (d_a, d_b)

    def _two_matmuls(
        self, tile: Tile, head: Head, d_logits: Any, needed: tuple[bool, bool], into: WeightSum
    ) -> tuple[Any, Any]:
        """`d_hidden` in the compute type, and `d_weight` added to `into`, where `needed`."""

        def by(matmuls: Matmuls, hidden: Array, weight: Array, d_logits: Any) -> Any:
            rounded = d_logits if isinstance(d_logits, Gradient) else matmuls.rounded(d_logits)
            d_hidden = _hidden_gradient(matmuls, weight, rounded) if needed[0] else None
            if not needed[1]:
                return d_hidden, None
            return d_hidden, self._weight_gradient(matmuls, hidden, rounded, into.dtype)

        both: Any = functools.partial(by, head.matmuls)
        if head.matmuls.dtype == np.float16 and not isinstance(d_logits, Gradient):
            # The scaling of float16 would overflow a tangent, so derivatives use float32 matmuls.
            both = differentiated_as(both, functools.partial(by, head.matmuls.wide))

        def added(d_logits: Any, total: Array | None) -> tuple[Any, Any]:
            d_hidden, d_weight = both(head.hidden, head.weight, d_logits)
            return d_hidden, d_weight if total is None else total + d_weight

        if tile.rows.live is None or into.is_first is None or not any(needed):
            return added(d_logits, into.total)
        # A chunk with no live row is skipped by a loop of at most one step, which adds in place
        # where a `cond` would copy the sum. The barrier keeps the matmuls from being hoisted out.
        rounded = d_logits if isinstance(d_logits, Gradient) else head.matmuls.rounded(d_logits)
        like = jax.typeof(head.hidden).update(dtype=head.dtype)
        zeros = zeros_as(like, like.shape, rounded.matrix) if needed[0] else None
        steps = largest_over_examples(tile.rows.live.any().astype(jnp.int32))
        return lax.fori_loop(
            jnp.zeros_like(steps),
            steps,
            lambda i, state: added(lax.optimization_barrier((rounded, i))[0], state[1]),
            (zeros, into.total),
        )

    def _weight_gradient(
        self, matmuls: Matmuls, hidden: Array, d_logits: Gradient, dtype: np.dtype
    ) -> Array:
        hidden, factor = matmuls.scaled_rows(hidden, d_logits.by_row)
        matrix, over, wide = d_logits.matrix, 0, matmuls.compute_dtype
        if matmuls.dtype == np.float32 and self.device.platform != "tpu":
            # In TF32 an H100 takes half as long again if neither operand has the summed axis last.
            # Flattening behind a barrier makes XLA carry out the transpose.
            flat, over = lax.optimization_barrier(hidden.T.ravel()), 1
            hidden = flat.reshape(hidden.shape[::-1])
        direct = factor is None and dtype == matmuls.dtype and wide != np.float64
        sides = (hidden, over, matrix, 0) if matmuls.class_axis else (matrix, 0, hidden, over)
        d_weight = matmuls.dot(*sides, dtype if direct else wide)
        return (d_weight if factor is None else d_weight * factor).astype(dtype)


def _hidden_gradient(matmuls: Matmuls, weight: Array, d_logits: Gradient) -> Array:
    assert d_logits.uniform is None, "only the kernel's matmuls add it"
    d_hidden = matmuls.dot(d_logits.matrix, 1, weight, matmuls.class_axis, matmuls.compute_dtype)
    return d_hidden if d_logits.by_row is None else d_hidden * d_logits.by_row


def in_range(block: Block, row: RowStats, d_sums: Sums) -> tuple[Array | None, Sums]:
    """A factor for each row, and the cotangent without it, so that a float16 gradient fits."""
    if block.values.matmuls.dtype != np.float16:
        return None, d_sums
    by_row = float16_divisor(gradient.largest_entry(block, row.sums, d_sums))
    return by_row, Sums._make(None if x is None else x / by_row for x in d_sums)


def from_logits(
    block: Block, row: RowStats, d_sums: Sums, offsets: Array | None, logits: Array
) -> Array:
    """The gradient of a `Head`'s block in the matmuls' type, from the logits that were saved."""
    if offsets is not None:
        assert row.target_logit is not None
        logits = half_logits.expand(block, logits, offsets, row.target_logit)
    d_logits = gradient.gradient(None, block.replace(values=logits), row, d_sums)
    return d_logits.astype(block.values.matmuls.dtype)
