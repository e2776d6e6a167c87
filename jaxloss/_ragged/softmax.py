"""The softmax and log-softmax within segments, with their derivative rules.

Inputs are in the compute type and hold -inf wherever they are masked or outside all segments.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax.mapped import with_axes_bound
from jaxloss._math.numerics import divide
from jaxloss._ragged.segments import Segments


def _distances(x: Array, segments: Segments) -> tuple[Array, Array]:
    """Each entry minus the maximum of its segment, and those maxima."""
    largest = segments.max(lax.stop_gradient(x))
    shift = segments.spread(jnp.where(largest == -jnp.inf, 0, largest))
    return jnp.where(x == -jnp.inf, -jnp.inf, x - shift), largest


def probabilities(x: Array, segments: Segments) -> Array:
    relative = jnp.exp(_distances(x, segments)[0])
    return jnp.where(relative == 0, 0, divide(relative, segments.spread(segments.sum(relative))))


def pull_back(p: Array, cotangent: Array, segments: Segments) -> Array:
    """The vjp of the softmax, given its result `p`."""
    # The cotangent of a zero probability is often infinite, as under a logarithm.
    cotangent = jnp.where(p == 0, 0, cotangent)
    mean = segments.spread(segments.sum(p * cotangent))
    return jnp.where(p == 0, 0, p * (cotangent - mean))


def _bound(rule: Callable[..., Any]) -> Callable[..., Any]:
    """`rule`, with the `vmap` axes of the `Segments` among its arguments bound."""

    def bound(*args: Any) -> Any:
        nodes = jax.tree.leaves(args, is_leaf=lambda x: isinstance(x, Segments))
        (segments,) = (x for x in nodes if isinstance(x, Segments))
        return with_axes_bound(rule, segments.vmap_sizes)(*args)

    return bound


def _softmax_forward(x: Array, segments: Segments) -> tuple[Array, tuple[Array, Segments]]:
    p = probabilities(x, segments)
    return p, (p, segments)


def _softmax_backward(saved: tuple[Array, Segments], cotangent: Array) -> tuple[Array, None]:
    return pull_back(saved[0], cotangent, saved[1]), None


softmax = jax.custom_vjp(probabilities)
softmax.defvjp(_bound(_softmax_forward), _bound(_softmax_backward))


def _log_softmax_forward(
    x: Array, segments: Segments
) -> tuple[Array, tuple[Array, Array, Segments]]:
    distance, largest = _distances(x, segments)
    # Each maximum's exp(0) = 1 is summed separately, so that a tiny remainder is not rounded away.
    top = (distance == 0).astype(x.dtype)
    occupied = largest != -jnp.inf
    excess = segments.sum(jnp.exp(distance) - top) + (segments.sum(top) - occupied.astype(x.dtype))
    log_p = jnp.where(x == -jnp.inf, -jnp.inf, distance - segments.spread(jnp.log1p(excess)))
    return log_p, (log_p, occupied, segments)


def _log_softmax_backward(
    saved: tuple[Array, Array, Segments], cotangent: Array
) -> tuple[Array, None]:
    log_p, occupied, segments = saved
    # exp(-0.5) > 1/2, so at most one entry of a segment is dominant. Its 1 - p comes from expm1,
    # which avoids cancellation.
    dominant = log_p > -0.5
    own = jnp.where(dominant, cotangent, 0)
    rest = segments.sum(jnp.where(dominant, 0, cotangent))
    p = jnp.exp(log_p)
    gradient = jnp.where(
        dominant,
        -own * jnp.expm1(log_p) - p * segments.spread(rest),
        cotangent - p * segments.spread(rest + segments.sum(own)),
    )
    return jnp.where(segments.spread(occupied), gradient, 0), None


@jax.custom_vjp
def log_softmax(x: Array, segments: Segments) -> Array:
    return _log_softmax_forward(x, segments)[0]


log_softmax.defvjp(_bound(_log_softmax_forward), _bound(_log_softmax_backward))
