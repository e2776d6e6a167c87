"""The terms of divergences between distributions `p` and `q`, from their finite logarithms."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array


def _kl(log_p: Array, log_q: Array) -> Array:
    """`p log(p / q) + q - p`, whose last two terms add up to 0 over the classes.

    Each is then at least 0 and of second order in `p - q`, so that a small divergence is not a
    difference of large sums, and the rounding of the normalisers drops out.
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
