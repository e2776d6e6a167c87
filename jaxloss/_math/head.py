"""A `Head`, which is logits that are not multiplied out yet, and the matmuls that go with it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike

from jaxloss._sharding.layout import explicit_sharding


class Gradient(NamedTuple):
    """The gradient of a tile's logits: `by_row * matrix + uniform`.

    The other two have a value for each row, and None stands for 1 and for 0. The matmuls apply them
    to their small operands, so no pass over `matrix` has to. `uniform` leaves out padded classes.
    """

    matrix: Array
    by_row: Array | None = None
    uniform: Array | None = None


class WeightSum(NamedTuple):
    """Where a chunk's part of the weight's gradient goes."""

    dtype: np.dtype
    total: Array | None = None  # The sum of the earlier chunks' parts. None if there are none.
    # None if the chunk is sure to be the first. Under `Plan.overwrites`, `total` holds anything
    # where this is True.
    is_first: Array | None = None


def float16_divisor(largest: Array) -> Array:
    """The power of two that brings `largest` to just under 2**15, the top of float16's range.

    The limit of -120 keeps it a normal float32.
    """
    exponent = jnp.frexp(jnp.maximum(largest, 2.0**-120))[1]
    return jnp.ldexp(jnp.ones_like(largest), jnp.maximum(exponent - 15, -120))


@dataclasses.dataclass(frozen=True)
class Matmuls:
    """The layout, types and precision of the matmuls with one weight matrix."""

    class_axis: int
    dtype: np.dtype  # Of the operands.
    logits_dtype: np.dtype  # To which the logits are rounded.
    compute_dtype: np.dtype  # Of all arithmetic on them. A teacher has the student's.
    # Never None, which would pick up the default in force when a derivative rule is traced later.
    precision: PrecisionLike
    precision_is_ambient: bool = False  # It is that default, and not the caller's argument.

    def logits(self, hidden: Array, weight: Array) -> Array:
        wide = self.compute_dtype
        stored = self.dtype if self.logits_dtype == self.dtype else wide
        logits = self.dot(hidden, 1, weight, 1 - self.class_axis, stored).astype(wide)
        if self.logits_dtype.itemsize >= wide.itemsize:
            return logits
        # On a GPU, XLA may remove a cast down and back up, and do so in only one of two passes.
        rounded = jnp.finfo(self.logits_dtype)
        return lax.reduce_precision(logits, rounded.nexp, rounded.nmant)

    @property
    def wide(self) -> "Matmuls":
        """These with operands in the compute type, which their derivatives then have too."""
        return dataclasses.replace(self, dtype=self.compute_dtype)

    def wide_dot(self, a: Array, b: Array) -> Array:
        return self.wide.dot(a, 1, b, 0, self.compute_dtype)

    def as_operand(self, x: Array) -> Array:
        """`x` in the compute type, rounded as an operand is. Its gradient is not rounded."""
        x, narrow = x.astype(self.compute_dtype), jnp.finfo(self.dtype)
        if self.dtype == x.dtype:
            return x
        # With the exponent left alone, numbers that float16 holds as subnormals are not flushed.
        return x + lax.stop_gradient(lax.reduce_precision(x, 8, narrow.nmant) - x)

    def rounded(self, d_logits: Array) -> Gradient:
        """In the operands' type. Rows in float16 are scaled into range, whatever the loss scale."""
        if self.dtype != np.float16:
            return Gradient(d_logits.astype(self.dtype))
        divisor = float16_divisor(abs(d_logits).max(1, keepdims=True))
        return Gradient((d_logits / divisor).astype(self.dtype), divisor)

    def scaled_rows(self, hidden: Array, by_row: Array | None) -> tuple[Array, Array | None]:
        """`by_row * hidden`, as an operand, and in float16 a factor that is left for the result."""
        if by_row is None:
            return hidden, None
        hidden = hidden.astype(self.compute_dtype) * by_row
        divisor = float16_divisor(abs(hidden).max()) if self.dtype == np.float16 else None
        return (hidden if divisor is None else hidden / divisor).astype(self.dtype), divisor

    def dot(self, a: Array, over_a: int, b: Array, over_b: int, result: np.dtype) -> Array:
        # This avoids `lax.dot_general`, which quantisation libraries replace while a model runs.
        # Their version would reach only the matmuls traced just then, and would stay in the cache
        # for later calls.
        a, b = a.astype(self.dtype), b.astype(self.dtype)
        if result == np.float64:  # A GPU would multiply in the operands' type, and then widen.
            a, b = a.astype(result), b.astype(result)
        return lax.dot(
            a,
            b,
            dimension_numbers=(((over_a,), (over_b,)), ((), ())),
            precision=self.precision,
            preferred_element_type=result,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """`hidden @ weight + hidden @ a @ b + bias`, not multiplied out yet.

    A head's gradient is a `Head` too, with None for each part that is not needed.
    """

    hidden: Array  # [tokens, features]. Outside the `shard_map`, tokens have the batch shape.
    weight: Array
    bias: Array | None  # [1, classes], or as the caller gave it.
    adapter: tuple[Array, Array] | None  # `a` is [features, rank], and `b` is [rank, classes].
    matmuls: Matmuls = dataclasses.field(metadata={"static": True})

    @property
    def classes(self) -> int:
        return self.weight.shape[self.matmuls.class_axis]

    @property
    def shape(self) -> tuple[int, int]:
        return self.hidden.shape[0], self.classes

    @property
    def dtype(self) -> np.dtype:
        return self.matmuls.compute_dtype

    def replace(self, **changes: Any) -> "Head":
        return dataclasses.replace(self, **changes)

    def narrowed(self, *, weight: bool) -> "Head":
        """With hidden states no wider than the matmuls' operands, and on request the weight."""
        dtype, head = self.matmuls.dtype, self
        if self.hidden.dtype.itemsize > dtype.itemsize:
            head = head.replace(hidden=self.hidden.astype(dtype))
        return head.replace(weight=self.weight.astype(dtype)) if weight else head

    def logits(self) -> Array:
        logits = self.matmuls.logits(self.hidden, self.weight)
        if self.adapter is not None:
            logits += self.matmuls.wide_dot(self.low_rank(), self.adapter[1])
        return logits if self.bias is None else logits + self.bias

    def low_rank(self) -> Array:
        """`hidden @ a`, in the compute type. `a` may carry a scale beyond float16's range."""
        assert self.adapter is not None
        matmuls = self.matmuls.wide if self.matmuls.dtype == np.float16 else self.matmuls
        low_rank = matmuls.dot(self.hidden, 1, self.adapter[0], 0, self.dtype)
        # XLA would fold a later transpose into it, which a CPU cannot run from bfloat16.
        return lax.optimization_barrier(low_rank)

    def vectors(self, classes: Array) -> Array:
        """The weight's vector for each of `classes`, as rows."""
        axis = self.matmuls.class_axis
        at = (slice(None), classes) if axis else classes
        found = self.weight.at[at].get(mode="clip", out_sharding=explicit_sharding(self.hidden))
        return found.T if axis else found

    def summed_over_classes(self) -> Array:
        """The sum of the weight's vectors, as one row in the compute type."""
        return self.weight.sum(self.matmuls.class_axis, dtype=self.dtype)[None]
