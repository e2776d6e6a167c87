"""Small operations whose values and derivatives stay right at 0, infinity and NaN."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

LOG_OF_ZERO = -1e20  # Replaces log(0), so that a probability of 0 gives a finite loss.

# The coefficients of sinh(x) / x in powers of x**2, highest first. They are a minimax fit that
# keeps the relative error of the resulting tanh below 6e-8.
_SINH_SERIES: Any = (3.38719e-8, 2.624018e-6, 1.9911512e-4, 8.332053e-3, 0.16666725, 1.0)
_SATURATED = 100.0  # Up to here, the square of that series stays finite.


def compute_type(dtype: DTypeLike) -> np.dtype:
    """The type in which arithmetic on inputs of `dtype` is done."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def at_least(given: DTypeLike, least: DTypeLike) -> np.dtype:
    """A floating type promoted to `least`, or any other type as it is."""
    dtype: Any = jax.dtypes.canonicalize_dtype(given, allow_extended_dtype=True)
    return jnp.promote_types(dtype, least) if jnp.issubdtype(dtype, jnp.floating) else dtype


def power_below(number: int) -> int:
    """The largest power of two that is at most `number`, or 1."""
    return 1 << max(number.bit_length() - 1, 0)


@jax.custom_jvp
def times(factor: Array, value: Array) -> Array:
    """`factor * value`, with `0 * inf = 0` and no gradient to `factor` from an infinite value."""
    return factor * jnp.where((factor == 0) & jnp.isinf(value), 0, value)


times.defjvps(
    lambda tangent, _, factor, value: tangent * jnp.where(jnp.isinf(value), 0, value),
    lambda tangent, _, factor, value: factor * tangent,
)


def differentiated_as(function: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, replaced by the numerically safer `twin` when it is differentiated.

    Use it only in the fused head's loops. Elsewhere JAX may drop the rule; see `_jax.borrow`.
    """
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(twin, primals, tangents))
    return wrapped


def masking_tanh(x: Array) -> Array:
    """`tanh`, except that -inf stays -inf, so that a soft-cap does not undo a mask."""
    return _tanh32(x) if x.dtype == np.float32 else _unless_masked(x, jnp.tanh(x))


def _unless_masked(x: Array, result: Array) -> Array:
    return jnp.where(x == -jnp.inf, -jnp.inf, result)


@jax.custom_jvp
def _tanh32(x: Array) -> Array:
    """`sinh / sqrt(1 + sinh**2)`, within 4e-7 and with no division, unlike XLA's `tanh`.

    On a GPU a soft-capped loss is compute-bound, and this saves 4% to 8% of its time. The quotient
    damps the error of `sinh` for large `x`, so one short polynomial covers the whole range.

    The term added to the numerator is -inf at -inf, and far below its rounding for any finite `x`.
    It takes one instruction, where a select would slow the kernels by a tenth.
    """
    sinh = _sinh32(x)
    return (sinh + jnp.minimum(x, _SATURATED) * 2.0**-110) * lax.rsqrt(1 + sinh * sinh)


@_tanh32.defjvp
def _tanh32_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Its value takes the select, since a second derivative would multiply that term by 0.

    At -inf the slope is below 1e-28 and meets an exponential of 0, so it needs none.
    """
    (x,), (tangent,) = primals, tangents
    sinh = _sinh32(x)
    inverse = lax.rsqrt(1 + sinh * sinh)
    return _unless_masked(x, sinh * inverse), tangent * inverse**2


def _sinh32(x: Array) -> Array:
    x = jnp.maximum(jnp.minimum(x, _SATURATED), -_SATURATED)
    square, series = x * x, _SINH_SERIES[0]
    for coefficient in _SINH_SERIES[1:]:
        series = series * square + coefficient
    return x * series


def divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or the numerator where the denominator is 0."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def poison(x: Array, bad: Array) -> Array:
    """`x`, with a NaN value and a NaN gradient where `bad`.

    Selecting NaN would leave the gradient finite, and `optax.apply_if_finite` would take the step.
    """
    return x * nan_or_one(bad).astype(x.dtype)


def nan_or_one(bad: Array) -> Array:
    """NaN where `bad`, else 1. Selects bits, as a NaN constant would trip `jax_debug_nans`."""
    nan, one = np.array([np.nan, 1], np.float32).view(np.int32)
    return lax.bitcast_convert_type(jnp.where(bad, nan, one), jnp.float32)


def is_probability(p: Array) -> Array:
    """Whether `p` is finite and has no minus sign, by one comparison of its bits."""
    bits = np.dtype(f"uint{8 * p.dtype.itemsize}")
    return lax.bitcast_convert_type(p, bits) < np.array(np.inf, p.dtype).view(bits)


@jax.custom_jvp
def log_probability(p: Array) -> Array:
    """`log(p)`, where `log(0)` is `LOG_OF_ZERO` with gradient 0.

    It takes a select, because up to JAX 0.10 a CPU's maximum over a large array drops a NaN.
    """
    return jnp.where(p == 0, LOG_OF_ZERO, jnp.log(p))


log_probability.defjvps(lambda tangent, _, p: tangent / jnp.where(p == 0, jnp.inf, p))


def leading(x: Any, rank: int) -> Any:
    """`x` with trailing axes of size 1, so that it broadcasts from the left."""
    return x.reshape(x.shape + (1,) * (rank - x.ndim))
