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
from jaxloss._sharding.axes import Axes, is_summed


@dataclasses.dataclass(frozen=True)
class Formula:
    """`function(constants, log_prob, *arguments)`, with the entropy after `log_prob` on request.

    It is a static argument of `jit`, so equal losses should compare equal.
    """

    function: Callable[..., Array]
    with_entropy: bool = False
    # Ignored rows keep their arguments, and their `log_prob` of 0. Otherwise see `harmless`.
    unguarded: bool = False

    def of_rows(self, constants: Any, row_mask: Array, log_prob: Array, *others: Array) -> Array:
        """Its value for each row, which is NaN if `log_prob` is, and arbitrary in ignored rows."""
        given = log_prob, *others
        if not self.unguarded:
            used, given = harmless(row_mask, given)
            constants = frozen_unless(used, constants)
        return poison(self.function(constants, *given), jnp.isnan(log_prob))


def harmless(row_mask: Array, given: tuple[Array, ...], axes: Axes = ()) -> tuple[Array, Any]:
    """Whether any row counts, and a formula's arguments, where ignored rows repeat one that does.

    An ignored row's cotangent is 0, but the derivative at its own values may be infinite, and the
    product would reach the gradient of the constants. The row may come from any device of `axes`.
    If there is none, the first argument is -1 and the others are 1. Rows lie on all axes but the
    last.
    """
    shape = row_mask.shape
    position: Any = sum(columns(row_mask, i) * math.prod(shape[i + 1 :]) for i in range(len(shape)))
    last, used = math.prod(shape), row_mask.any()
    first = row_mask & (position == keep(row_mask, position, last).min(initial=last))
    if axes:
        donor = lax.pmax(keep(used, lax.axis_index(axes), -1), axes)
        first, used = first & (lax.axis_index(axes) == donor), donor >= 0

    def filled(x: Array, otherwise: int = 1) -> Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        stand_in = jnp.where(first, lax.stop_gradient(x), jnp.zeros_like(x))
        stand_in = stand_in.sum(range(x.ndim - 1), dtype=x.dtype, keepdims=True)
        stand_in = lax.psum(stand_in, axes).astype(x.dtype) if axes else stand_in
        return jnp.where(row_mask, x, jnp.where(used, stand_in, jnp.asarray(otherwise, x.dtype)))

    return used, (filled(given[0], -1), *map(filled, given[1:]))


def frozen_unless(used: Array, constants: Any) -> Any:
    """The constants, with no gradient if no row counts, as there is then no row to repeat.

    One that devices share while `used` differs between them must keep its type, and stays as it is.
    """

    def frozen(x: Any) -> Any:
        traced = isinstance(x, jax.core.Tracer) and isinstance(x, Array)
        if not (traced and jnp.issubdtype(x.dtype, jnp.floating)) or is_summed(x, used):
            return x
        return jnp.where(used, x, lax.stop_gradient(x))

    return jax.tree.map(frozen, constants)
