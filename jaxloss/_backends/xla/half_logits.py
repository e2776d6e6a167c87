"""Float32 logits kept in 16 bits, for gradients that `scaled_exp` cannot factor.

The loss always comes from the float32 logits. Only its gradient is computed from these.

Rounding a logit of 100 to float16 would move its exponential by 3%. So each `GROUP` of a row's
classes has a float32 *offset*, its largest logit, and the matrix holds

    (logit - offset) / temperature

in float16. An entry that lies `k` below the offset gets an error of at most `k * 2**-11` in its
exponent. That is `k * exp(-k) * 2**-11` of the group's largest exponential, and so less than the
gradient's own rounding to float16. Logits that are all close keep 11 bits of their differences,
which is what the entropy's gradient consists of.

**The target** is left out, and kept in float32. In a confident row it would be the offset, and all
of the gradient lies in the classes far below it.

**With a soft-cap** the largest logit may be saturated, and far above those that have a gradient. So
the offset is limited to `cap * log(c) / 2`, where `c` is the scale of `_math.stats`. A logit `u`
caps beyond that has a slope below `4 * exp(-2 * u) / c`, which keeps its error as small as above.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._math import stats
from jaxloss._math.stats import Block, keep

GROUP = 128
# With a soft-cap, a distance of one cap is stored as at most this. Float16 ends at 2**16, so only a
# logit more than 64 caps from the offset overflows, and its `tanh` is 1 or -1 in any case.
_LARGEST_CAP = 2.0**10


class Code(NamedTuple):
    """The two scalars that say how logits are stored. Either is None if it has no effect."""

    unit: Array | None  # The factor on a logit's distance from the offset.
    limit: Array | None  # On the offset's magnitude.

    def offset(self, largest: Array) -> Array:
        if self.limit is None:
            return jnp.maximum(largest, jnp.finfo(largest.dtype).min)
        return jnp.minimum(jnp.maximum(largest, -self.limit), self.limit)

    def encode(self, logits: Array, offset: Array, dtype: Any) -> Array:
        """The bits are typed as the matmuls' `dtype`, so that the gradient can overwrite them."""
        distance = logits - offset if self.unit is None else (logits - offset) * self.unit
        half = distance.astype(jnp.float16)
        return half if dtype == half.dtype else lax.bitcast_convert_type(half, dtype)


def code_for(block: Block) -> Code:
    cap, scale = block.form.softcap, block.scale
    if cap is None or scale is None:
        return Code(scale, None)
    return Code(jnp.minimum(scale, _LARGEST_CAP) / cap, cap * jnp.maximum(jnp.log(scale) / 2, 1))


def compress(block: Block, dtype: Any) -> tuple[Array, Array]:
    """The matrix, and the offsets as `[rows, groups]`."""
    code = code_for(block)
    assert block.label is not None
    others = keep(block.class_mask, stats.columns(block.values, 1) != block.label, False)
    logits, (rows, classes) = keep(others, block.values, -jnp.inf), block.values.shape
    padded = jnp.pad(logits, ((0, 0), (0, -classes % GROUP)), constant_values=-jnp.inf)
    offsets = code.offset(padded.reshape(rows, padded.shape[1] // GROUP, GROUP).max(2))
    return code.encode(logits, _spread(offsets, classes), dtype), offsets


def expand(block: Block, matrix: Array, offsets: Array, target_logit: Array) -> Array:
    """The logits, which are 0 in ignored rows. `block.values` is not read."""
    unit = code_for(block).unit
    matrix, offsets = keep(block.row_mask, matrix), keep(block.row_mask, offsets)
    distances = lax.bitcast_convert_type(matrix, jnp.float16).astype(offsets.dtype)
    logits = (distances if unit is None else distances * (1 / unit)) + _spread(
        offsets, matrix.shape[1]
    )
    return jnp.where(stats.columns(logits, 1) == block.label, target_logit, logits)


def _spread(offsets: Array, classes: int) -> Array:
    return offsets.repeat(GROUP, 1)[:, :classes]
