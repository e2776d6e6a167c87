"""Logits as a product of hidden states and a weight: the matmul, and the two for its gradients."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._math.numerics import compute_type, differentiated_as
from jaxloss._sharding.layout import shown_sharding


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

    dtype: Any
    total: Array | None = None  # The sum of the earlier chunks' parts. None if there is one chunk.
    is_first: Array | None = None  # With the kernel, `total` then holds anything.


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
    logits_dtype: np.dtype
    # Never None, which would pick up the default in force when a derivative rule is traced later.
    precision: Any

    @property
    def compute_dtype(self) -> np.dtype:
        """The type of the logits and of all arithmetic on them."""
        return np.promote_types(compute_type(self.dtype), compute_type(self.logits_dtype))

    def logits(self, hidden: Array, weight: Array) -> Array:
        wide = self.compute_dtype
        stored = self.dtype if self.logits_dtype == self.dtype else wide
        logits = self._dot(hidden, 1, weight, 1 - self.class_axis, stored).astype(wide)
        if self.logits_dtype.itemsize >= wide.itemsize:
            return logits
        # On a GPU, XLA may remove a cast down and back up, and do so in only one of two passes.
        rounded = jnp.finfo(self.logits_dtype)
        return lax.reduce_precision(logits, rounded.nexp, rounded.nmant)

    def wide_dot(self, a: Array, b: Array) -> Array:
        """`a @ b` in the compute type, which its derivatives then have too. For an adapter."""
        wide = dataclasses.replace(self, dtype=self.compute_dtype)
        return wide._dot(a, 1, b, 0, wide.dtype)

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

    def pull_back(
        self,
        hidden: Array,
        weight: Array,
        gradient: Gradient | Array,
        wanted: tuple[bool, bool],
        weight_dtype: np.dtype,
    ) -> tuple[Array | None, Array | None]:
        """`d_hidden` in the compute type and `d_weight` in `weight_dtype`, where `wanted`."""
        if isinstance(gradient, Gradient):
            return self._pull_back(hidden, weight, gradient, wanted, weight_dtype)

        def by(matmuls: Matmuls) -> Any:
            return lambda hidden, weight, d_logits: matmuls._pull_back(
                hidden, weight, matmuls.rounded(d_logits), wanted, weight_dtype
            )

        if self.dtype != np.float16:
            return by(self)(hidden, weight, gradient)
        # The scaling of float16 would overflow a tangent, so derivatives use float32 matmuls.
        wide = dataclasses.replace(self, dtype=compute_type(self.dtype))
        return differentiated_as(by(self), by(wide))(hidden, weight, gradient)

    def _pull_back(
        self,
        hidden: Array,
        weight: Array,
        gradient: Gradient,
        wanted: tuple[bool, bool],
        weight_dtype: np.dtype,
    ) -> tuple[Array | None, Array | None]:
        (matrix, by_row, uniform), wide = gradient, self.compute_dtype
        assert uniform is None, "only the kernel's matmuls add it"
        d_hidden = d_weight = None
        if wanted[0]:
            d_hidden = self._dot(matrix, 1, weight, self.class_axis, wide)
            d_hidden = d_hidden if by_row is None else d_hidden * by_row
        if wanted[1]:
            hidden, factor = self.scaled_rows(hidden, by_row)
            over = 0
            if self.dtype == np.float32:
                # In TF32 an H100 takes half as long again if neither operand has the summed axis
                # last. Flattening behind a barrier makes XLA carry out the transpose.
                flat, over = lax.optimization_barrier(hidden.T.ravel()), 1
                hidden = flat.reshape(hidden.shape[::-1])
            direct = factor is None and weight_dtype == self.dtype and wide != np.float64
            sides = (hidden, over, matrix, 0) if self.class_axis else (matrix, 0, hidden, over)
            d_weight = self._dot(*sides, weight_dtype if direct else wide)
            d_weight = (d_weight if factor is None else d_weight * factor).astype(weight_dtype)
        return d_hidden, d_weight

    def _dot(self, a: Array, over_a: int, b: Array, over_b: int, result: np.dtype) -> Array:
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
class Product:
    """`hidden @ weight + bias`, and any adapter's part, not yet multiplied out.

    A kernel forms these logits by itself.
    """

    hidden: Array
    weight: Array
    bias: Array | None
    matmuls: Matmuls = dataclasses.field(metadata={"static": True})
    # `hidden @ a` as `[tokens, rank]` and `b` as `[rank, classes]`, both in the compute type.
    adapter: tuple[Array, Array] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.hidden.shape[0], self.weight.shape[self.matmuls.class_axis]

    @property
    def dtype(self) -> np.dtype:
        return self.matmuls.compute_dtype

    def logits(self) -> Array:
        return self.completed(self.matmuls.logits(self.hidden, self.weight))

    def completed(self, logits: Array) -> Array:
        """`hidden @ weight`, with the adapter's part and the bias added."""
        if self.adapter is not None:
            logits += self.matmuls.wide_dot(*self.adapter)
        return logits if self.bias is None else logits + self.bias

    def with_hidden(self, hidden: Array) -> "Product":
        return dataclasses.replace(self, hidden=hidden)

    def vectors(self, classes: Array) -> Array:
        """The weight's vector for each of `classes`, as rows."""
        axis = self.matmuls.class_axis
        at = (slice(None), classes) if axis else classes
        found = self.weight.at[at].get(mode="clip", out_sharding=shown_sharding(self.hidden))
        return found.T if axis else found

    def summed_over_classes(self) -> Array:
        """The sum of the weight's vectors, as one row in the compute type."""
        return self.weight.sum(self.matmuls.class_axis, dtype=self.dtype)[None]
