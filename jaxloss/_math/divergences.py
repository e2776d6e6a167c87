"""Per-class terms of divergences between `p` and `q`, computed from their log-probabilities."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._math.stats import FAR_BELOW, finite
from jaxloss.typing import Divergence

# The Taylor coefficients of `(r + expm1(-r)) / r**2`, highest first. For |r| < 1, the first one
# that is left out is below float32's rounding.
_SERIES: Any = tuple((-1) ** n / math.factorial(n + 2) for n in reversed(range(9)))


def _curvature(r: Array) -> Array:
    """`r + expm1(-r)` for |r| < 1. The series does not cancel, and on a GPU it is much faster."""
    if r.dtype == np.float64:
        return r + jnp.expm1(-r)
    series: Any = functools.reduce(lambda total, c: total * r + c, _SERIES)
    return r * r * series


def _kl(log_p: Array, log_q: Array, ratio: Array) -> Array:
    """`p * ratio + q - p` for `ratio = log(p / q)`. Over the classes, the last two add up to 0.

    With them, the value for each class is non-negative and of second order in `p - q`. So a small
    divergence is not a difference of large sums, and rounding errors in the normalisers cancel.
    """
    p, near = jnp.exp(log_p), abs(ratio) < 1
    small = jnp.where(near, ratio, 0)
    terms = jnp.where(near, p * _curvature(small), p * (ratio - 1) + jnp.exp(log_q))
    return terms + jnp.where((p > 0) & (log_q <= FAR_BELOW), jnp.inf, 0)


def _js(log_p: Array, log_q: Array, shares: tuple[Array, Array]) -> Array:
    """`beta kl(p, m) + (1 - beta) kl(q, m)`, with `m = beta p + (1 - beta) q`.

    Call the side with the smaller share `b`, that share `w`, and the other side `a`. With
    `d = log(b / a)`,

        log(m / a) = log1p(w * expm1(d)),      log(m / b) = log(m / a) - d.

    The argument of `log1p` is at least -1/2, and `1 - w` is never formed, so the first keeps its
    digits for any `w`. Once `w * b` is all of `m` to rounding, the second is `log(w)` and no longer
    depends on `d`. So `d` stops there, before it could overflow or cancel.
    """
    first = shares[0] < shares[1]
    log_a, log_b = jnp.where(first, log_q, log_p), jnp.where(first, log_p, log_q)
    large, small = jnp.where(first, *shares[::-1]), jnp.where(first, *shares)
    info, d = jnp.finfo(log_p.dtype), log_b - log_a
    limit = jnp.minimum(-jnp.log(lax.stop_gradient(small) * info.eps), math.log(info.max) - 1)
    limited = jnp.where(d < limit, d, limit)
    rise = jnp.log1p(small * jnp.expm1(limited))
    over_a, over_b = rise + (d - limited), rise - limited
    log_m = jnp.where(d < 0, log_a + over_a, log_b + over_b)
    return large * _kl(log_a, log_m, -over_a) + small * _kl(log_b, log_m, -over_b)


def divergence_terms(name: Divergence, shares: Any, log_p: Array, log_q: Array) -> Array:
    """The terms of the `Divergence` called `name`. A probability may be 0 on either side.

    `shares` are `beta` and `1 - beta`, for `"js"`.
    """
    log_p, log_q = finite(log_p), finite(log_q)
    if name == "js":
        return _js(log_p, log_q, shares)
    return _kl(log_p, log_q, log_p - log_q) if name == "kl" else _kl(log_q, log_p, log_q - log_p)
