"""Logits as a product of hidden states and a weight: the matmul, and the two for its gradients."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._math.numerics import compute_type, differentiated_as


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

    def pull_back(
        self,
        hidden: Array,
        weight: Array,
        gradient: Array,
        by_row: Array | None,
        wanted: tuple[bool, bool],
    ) -> tuple[Array | None, Array | None]:
        """`d_hidden` and `d_weight` where `wanted`, given `d_logits = by_row * gradient`."""
        if self.dtype != np.float16:
            return self._pull_back(wanted, by_row, hidden, weight, gradient)

        def scaled(hidden: Array, weight: Array, gradient: Array) -> Any:
            # float16 has a narrow range. Whatever the loss scale, a power of two brings the largest
            # entry to just under 2**15. The limit of -120 keeps that power a normal float32.
            power = jnp.maximum(jnp.frexp(jnp.abs(gradient).max())[1] - 15, -120)
            undo = jnp.ldexp(jnp.ones((), gradient.dtype), power)
            found = self._pull_back(wanted, None, hidden, weight, gradient / undo)
            return jax.tree.map(lambda x: x * undo, found)

        # That scaling would overflow a tangent, so derivatives use unscaled float32 matmuls.
        wide = dataclasses.replace(self, dtype=compute_type(self.dtype))
        twin = functools.partial(wide._pull_back, wanted, None)
        return differentiated_as(scaled, twin)(hidden, weight, gradient)

    def _pull_back(
        self,
        wanted: tuple[bool, bool],
        by_row: Array | None,
        hidden: Array,
        weight: Array,
        gradient: Array,
    ) -> tuple[Array | None, Array | None]:
        wide, d_hidden, d_weight = self.compute_dtype, None, None
        if wanted[0]:
            d_hidden = self._dot(gradient, 1, weight, self.class_axis, wide)
            d_hidden = d_hidden if by_row is None else d_hidden * by_row
        if wanted[1]:
            hidden = hidden if by_row is None else hidden.astype(wide) * by_row
            first, second = (hidden, gradient) if self.class_axis else (gradient, hidden)
            d_weight = self._dot(first, 0, second, 0, wide)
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
    """`hidden @ weight + bias`, not yet multiplied out. A kernel forms these logits by itself."""

    hidden: Array
    weight: Array
    bias: Array | None
    matmuls: Matmuls = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.hidden.shape[0], self.weight.shape[self.matmuls.class_axis]

    @property
    def dtype(self) -> np.dtype:
        return self.matmuls.compute_dtype

    def logits(self) -> Array:
        logits = self.matmuls.logits(self.hidden, self.weight)
        return logits if self.bias is None else logits + self.bias
