"""Per-class terms of divergences between `p` and `q`, computed from finite log-probabilities."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

# The Taylor coefficients of `(r + expm1(-r)) / r**2`, highest first. For |r| < 1, the first one
# that is left out is below float32's rounding.
_SERIES: Any = tuple((-1) ** n / math.factorial(n + 2) for n in reversed(range(9)))


def _curvature(r: Array) -> Array:
    """`r + expm1(-r)` for |r| < 1. The series does not cancel, and on a GPU it is much faster."""
    if r.dtype == np.float64:
        return r + jnp.expm1(-r)
    series: Any = functools.reduce(lambda total, c: total * r + c, _SERIES)
    return r * r * series


def _kl(log_p: Array, log_q: Array) -> Array:
    """`p log(p / q) + q - p`, whose last two terms add up to 0 over the classes.

    With them, the value for each class is non-negative and of second order in `p - q`. So a small
    divergence is not a difference of large sums, and rounding errors in the normalisers cancel.
    """
    ratio, p = log_p - log_q, jnp.exp(log_p)
    near = abs(ratio) < 1
    small = jnp.where(near, ratio, 0)
    return jnp.where(near, p * _curvature(small), p * (ratio - 1) + jnp.exp(log_q))


def _js(log_p: Array, log_q: Array) -> Array:
    first = log_p >= log_q
    high, low = jnp.where(first, log_p, log_q), jnp.where(first, log_q, log_p)
    log_m = high + jnp.log1p(jnp.expm1(low - high) / 2)
    return (_kl(log_p, log_m) + _kl(log_q, log_m)) / 2


DIVERGENCES: dict[str, Callable[[Array, Array], Array]] = {
    "kl": _kl,
    "reverse_kl": lambda log_p, log_q: _kl(log_q, log_p),
    "js": _js,
}
