"""Small operations whose values and derivatives stay right at 0, infinity and NaN."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

LOG_OF_ZERO = -1e20


def compute_type(dtype: DTypeLike) -> np.dtype:
    """The type in which arithmetic on inputs of `dtype` is done."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def times(factor: Array, value: Array) -> Array:
    """`factor * value`, with `0 * inf = 0` and no gradient to `factor` from an infinite value."""
    infinite = jnp.isinf(value)
    at_infinity = lax.stop_gradient(factor) * jnp.where(factor == 0, 0, value)
    return jnp.where(infinite, at_infinity, factor * jnp.where(infinite, 0, value))


def divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or the numerator where the denominator is 0."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def poison(x: Array, bad: Array) -> Array:
    """`x`, with a NaN value and a NaN gradient where `bad`.

    Selecting NaN would leave the gradient finite, and `optax.apply_if_finite` would take the step.
    """
    return x * jnp.where(bad, jnp.nan, 1).astype(x.dtype)


def log_probability(p: Array) -> Array:
    """`log(p)`, where `log(0)` is `LOG_OF_ZERO` with gradient 0."""
    zero = p == 0
    return jnp.where(zero, LOG_OF_ZERO, jnp.log(jnp.where(zero, 1, p)))
