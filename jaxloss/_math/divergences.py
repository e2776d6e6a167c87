"""Per-class terms of divergences between `p` and `q`, computed from finite log-probabilities."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array


def _kl(log_p: Array, log_q: Array) -> Array:
    """`p log(p / q) + q - p`, whose last two terms add up to 0 over the classes.

    With them, the value for each class is non-negative and of second order in `p - q`. So a small
    divergence is not a difference of large sums, and rounding errors in the normalisers cancel.
    """
    ratio, p = log_p - log_q, jnp.exp(log_p)
    near = abs(ratio) < 1
    small = jnp.where(near, ratio, 0)
    return jnp.where(near, p * (small + jnp.expm1(-small)), p * (ratio - 1) + jnp.exp(log_q))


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
