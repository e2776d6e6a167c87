"""The softmax, log-softmax and cross entropy within segments, with their derivative rules.

Inputs are in the compute type and hold -inf wherever they are masked. Entries outside all
segments may hold anything.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax.mapped import with_axes_bound
from jaxloss._jax.refusals import refusing_forward_mode
from jaxloss._math.numerics import divide, times
from jaxloss._math.segments import Segments
from jaxloss._sharding.axes import shard_start, vary_alike

# Above this log-probability an entry is dominant: exp(-0.5) > 1/2, so it is its segment's only
# maximum. Its 1 - p comes from `expm1`, which avoids cancellation.
_DOMINANT = -0.5


def _with_rule(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The function with these `custom_vjp` rules, which `autodiff=True` leaves out."""

    def plain(*args: Any) -> Any:
        return forward(*args)[0]

    ruled = jax.custom_vjp(plain)
    ruled.defvjp(_bound(forward), _bound(backward))

    def call(*args: Any, autodiff: bool) -> Any:
        args = vary_alike(args)
        return plain(*args) if autodiff else ruled(*refusing_forward_mode(args))

    return call


def _bound(rule: Callable[..., Any]) -> Callable[..., Any]:
    """`rule`, with the `vmap` axes of the `Segments` among its arguments bound."""

    def bound(*args: Any) -> Any:
        nodes = jax.tree.leaves(args, is_leaf=lambda x: isinstance(x, Segments))
        (segments,) = (x for x in nodes if isinstance(x, Segments))
        return with_axes_bound(rule, segments.vmap_sizes)(*args)

    return bound


def _distances(x: Array, segments: Segments) -> Array:
    """Each entry minus the maximum of its segment, or -inf if it is masked or in no segment."""
    largest = segments.max(lax.stop_gradient(x))
    # A maximum over shards can drop NaN, so a segment whose maximum is -inf may still hold one.
    shift = segments.spread(segments.outside(jnp.where(largest == -jnp.inf, 0, largest), -jnp.inf))
    distance = x - jnp.maximum(shift, jnp.finfo(x.dtype).min)  # `checkify` would flag inf - inf.
    return jnp.where((x == -jnp.inf) | (shift == -jnp.inf), -jnp.inf, distance)


def probabilities(x: Array, segments: Segments) -> Array:
    relative = jnp.exp(_distances(x, segments))
    return jnp.where(relative == 0, 0, divide(relative, segments.spread(segments.sum(relative))))


def pull_back(p: Array, cotangent: Array, segments: Segments) -> Array:
    """The vjp of the softmax, given its result `p`."""
    # The cotangent of a zero probability is often infinite, as under a logarithm.
    cotangent = jnp.where(p == 0, 0, cotangent)
    mean = segments.spread(segments.sum(p * cotangent))
    return jnp.where(p == 0, 0, p * (cotangent - mean))


def _softmax_forward(x: Array, segments: Segments) -> tuple[Array, tuple[Array, Segments]]:
    p = probabilities(x, segments)
    return p, (p, segments)


def _softmax_backward(saved: tuple[Array, Segments], cotangent: Array) -> tuple[Array, None]:
    return pull_back(saved[0], cotangent, saved[1]), None


def _normalise(
    distance: Array, segments: Segments, *others: Array
) -> tuple[Array, Array, list[Array]]:
    """For each segment, by how much its sum of `exp(distance)` exceeds 1, whether it has a softmax,
    and its sums of `others`.

    Each maximum's `exp(0) = 1` is summed separately, so that a tiny remainder is not rounded away.
    """
    top = (distance == 0).astype(distance.dtype)
    remainder, tops, *sums = segments.sums(jnp.exp(distance) - top, top, *others)
    occupied = remainder + tops != 0  # Also true of NaN, which must reach the gradient.
    return remainder + (tops - occupied.astype(tops.dtype)), occupied, sums


def _log_probabilities(distance: Array, excess: Array, segments: Segments) -> Array:
    return jnp.where(distance == -jnp.inf, -jnp.inf, distance - segments.spread(jnp.log1p(excess)))


def _through_log_softmax(
    p: Array, miss: Array, dominant: Array, cotangent: Array, total: Array, rest: Array
) -> Array:
    """The vjp `cotangent - p * total`, in a form that does not cancel at a `dominant` entry.

    There `miss` is `1 - p`, and `rest` is `total - cotangent`.
    """
    return jnp.where(dominant, cotangent * miss - p * rest, cotangent - p * total)


def _log_softmax_forward(x: Array, segments: Segments) -> tuple[Array, Any]:
    distance = _distances(x, segments)
    excess, occupied, _ = _normalise(distance, segments)
    log_p = _log_probabilities(distance, excess, segments)
    return log_p, (log_p, occupied, segments)


def _log_softmax_backward(saved: Any, cotangent: Array) -> tuple[Array, None]:
    log_p, occupied, segments = saved
    p, miss, dominant = jnp.exp(log_p), -jnp.expm1(log_p), log_p > _DOMINANT
    sums = map(segments.spread, segments.sums(cotangent, jnp.where(dominant, 0, cotangent)))
    gradient = _through_log_softmax(p, miss, dominant, cotangent, *sums)
    return jnp.where(segments.spread(occupied), gradient, 0), None


def _cross_entropy_forward(x: Array, labels: Array, segments: Segments) -> tuple[Any, Any]:
    """The results of `cross_entropy`, with the loss on the first shard only.

    With `d` the distances and `L` their log-sum-exp, the loss is `sum(labels) * L + sum(labels *
    -d)`. Neither term is negative, so nothing cancels. The sums are taken together, and include
    those that the backward pass needs.
    """
    distance = _distances(x, segments)
    # The derivative in the label of an impossible entry would be infinite, and counts as 0.
    labels = jnp.where(distance == -jnp.inf, lax.stop_gradient(labels), labels)
    terms = times(labels, -distance), labels, jnp.where(distance == 0, 0, labels)
    excess, occupied, (linear, mass, rest) = _normalise(distance, segments, *terms)
    loss = mass * jnp.log1p(excess) + linear
    if segments.axes:
        loss = jnp.where(shard_start(1, segments.axes) == 0, loss, 0)  # See `cross_entropy`.
    results = loss, lax.stop_gradient(mass), occupied
    return results, (distance, labels, excess, mass, rest, occupied, segments)


def _cross_entropy_backward(saved: Any, cotangents: Any) -> tuple[Array, Array, None]:
    """Takes `p` from the exponentials `e` of the forward pass and their excess `R`.

    Then `p = e / (1 + R)` and `1 - p = (R + (1 - e)) / (1 + R)`. A maximum is dominant if `R < 1`.
    Its `1 - e` is exactly 0, so `1 - p` keeps its digits without an `expm1` for each entry.
    """
    distance, labels, excess, mass, rest, occupied, segments = saved
    log_p = _log_probabilities(distance, excess, segments)
    tables = jnp.where(occupied, -cotangents[0], 0), excess, mass, rest
    factor, excess, mass, rest = map(segments.spread, tables)
    relative, inverse = jnp.exp(distance), 1 / (1 + excess)
    p = jnp.where(distance == -jnp.inf, 0, relative * inverse)
    miss = (excess + (1 - relative)) * inverse
    d_x = _through_log_softmax(p, miss, (distance == 0) & (excess < 1), labels, mass, rest)
    return factor * d_x, factor * jnp.where(log_p == -jnp.inf, 0, log_p), None


softmax = _with_rule(_softmax_forward, _softmax_backward)
log_softmax = _with_rule(_log_softmax_forward, _log_softmax_backward)
_cross_entropy = _with_rule(_cross_entropy_forward, _cross_entropy_backward)


def cross_entropy(
    x: Array, labels: Array, segments: Segments, *, autodiff: bool
) -> tuple[Array, Array, Array]:
    """Each segment's loss and, without a gradient, its label mass and whether it has a softmax.

    Each shard may have its own cotangent for the loss, and the backward rule needs their sum. So
    the loss reaches all shards by a `psum` outside the rule, whose transpose is that sum.
    """
    loss, mass, occupied = _cross_entropy(x, labels, segments, autodiff=autodiff)
    return lax.psum(loss, segments.axes) if segments.axes else loss, mass, occupied
