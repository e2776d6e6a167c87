"""Losses that are an elementwise function of the label's log-probability, such as GRPO's.

Such a loss reaches the logits only through the row's sums. So its derivative is a factor on each
row of cross entropy's gradient, and on the entropy's if it reads that, which autodiff finds.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._math.numerics import poison
from jaxloss._math.stats import columns, keep


@dataclasses.dataclass(frozen=True)
class Formula:
    """`function(constants, log_prob, *arguments)`, with the entropy after `log_prob` on request.

    It is a static argument of `jit`, so equal losses should compare equal.
    """

    function: Callable[..., Array]
    with_entropy: bool = False
    # Its gradient may sum over devices. A loop whose length differs between them must not run it.
    may_communicate: bool = False
    # Its derivatives are finite where `log_prob` is 0, as it is in ignored rows.
    safe_at_zero: bool = False

    def of_rows(self, constants: Any, row_mask: Array, log_prob: Array, *others: Array) -> Array:
        """Its value for each row, which is NaN if `log_prob` is, and arbitrary in ignored rows."""
        given = (constants, log_prob, *others)
        result = self.function(*(given if self.safe_at_zero else self._guarded(row_mask, *given)))
        return poison(result.astype(log_prob.dtype), jnp.isnan(log_prob))

    def _guarded(self, row_mask: Array, constants: Any, log_prob: Array, *others: Array) -> Any:
        """The arguments of `function`, with harmless values in ignored rows.

        An ignored row's cotangent is 0, but the derivative there may be infinite, and the product
        would reach the gradient of the constants. So such a row repeats the first that counts.
        """
        shape = row_mask.shape
        position: Any = sum(
            columns(row_mask, i) * math.prod(shape[i + 1 :]) for i in range(len(shape))
        )
        last = math.prod(shape)
        first = row_mask & (position == keep(row_mask, position, last).min(initial=last))

        def filled(x: Array, otherwise: int = 1) -> Array:
            stand_in = jnp.where(first, lax.stop_gradient(x), jnp.zeros_like(x)).sum(dtype=x.dtype)
            stand_in = jnp.where(row_mask.any(), stand_in, jnp.asarray(otherwise, x.dtype))
            return jnp.where(row_mask, x, stand_in)

        def frozen_if_unused(x: Array) -> Array:
            floating = jnp.issubdtype(x.dtype, jnp.floating)
            return jnp.where(row_mask.any(), x, lax.stop_gradient(x)) if floating else x

        if not self.may_communicate:  # Otherwise they must keep their types.
            constants = jax.tree.map(frozen_if_unused, constants)
        return constants, filled(log_prob, -1), *map(filled, others)
