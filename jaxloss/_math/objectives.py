"""The loss of each row from its statistics: smoothing and z-loss, by ordinary autodiff."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxloss._math.numerics import times
from jaxloss._math.stats import Sums, finite, keep

_NEAR = -1


@dataclasses.dataclass(frozen=True)
class Formula:
    """A loss that is an elementwise function of the label's log-probability, such as focal loss.

    `function` also takes the entropy of the softmax if `with_entropy`. It is a static argument of
    `jit`, so equal losses should compare equal.
    """

    function: Callable[..., Array]
    with_entropy: bool = False


class Objective(NamedTuple):
    loss: Array
    nll: Array  # The loss without smoothing and z-loss.
    mass: Array  # sum of w * label
    log_total: Array  # logsumexp(z), less the scaled shift
    void: Array  # Every logit is -inf, so the row has no softmax and the above are stand-ins.
    has_terms: Array  # Some factor of the loss is not 0, so a void row has no loss either.
    pivot_loss: Array | None = None  # The pivot's negative log-probability.


def objective(
    sums: Sums,
    shift: Array,
    scale: Array | None,
    classes: int,
    smoothing: Array | None,
    z_loss: Array | None,
) -> Objective:
    def scaled(distance: Array) -> Array:
        return distance if scale is None else times(scale, distance)

    def linear(weight: Array, distances: Array) -> Array:
        """A weighted sum of negative log-probabilities."""
        return -distances if sums.rest is None else weight * log_total - scaled(distances)

    pivot_loss = None
    log_total = nll = mass = jnp.zeros_like(shift)
    void = jnp.zeros_like(shift, bool)
    if sums.gap is not None and sums.pivot_mass is not None:
        gap = scaled(sums.gap)
        pivot_loss = -gap
        if sums.rest is not None:
            void = (sums.rest == 0) & (gap == -jnp.inf)
            log_total, pivot_loss = _normalise(jnp.where(void, 0, gap), sums.rest)
        nll, mass = times(sums.pivot_mass, pivot_loss), sums.pivot_mass
    if sums.dot is not None and sums.mass is not None:
        nll, mass = nll + linear(sums.mass, sums.dot), mass + sums.mass

    loss = nll
    if smoothing is not None and sums.spread is not None and sums.span is not None:
        uniform = linear(sums.span, sums.spread) / classes
        loss = times(1 - smoothing, nll) + times(smoothing, uniform)
    if z_loss is not None:
        loss += times(
            z_loss, jnp.where(void, jnp.inf, (scaled(jnp.where(void, 0, shift)) + log_total) ** 2)
        )
    return Objective(loss, nll, mass, log_total, void, (mass != 0) | (loss != 0), pivot_loss)


def with_formula(
    formula: Formula, row: Objective, sums: Sums, scale: Array | None, kept: Array
) -> Objective:
    """`row`, with `formula` times the label's class weight as its loss."""
    assert row.pivot_loss is not None
    # An ignored row has a log-probability of 0, where a formula's derivative may be infinite.
    arguments = [keep(kept, -row.pivot_loss, -1)]
    if formula.with_entropy:
        arguments.append(keep(kept, entropy(sums, row, scale), 1))
    return row._replace(loss=times(row.mass, formula.function(*arguments)))


def entropy(sums: Sums, row: Objective, scale: Array | None) -> Array:
    """The entropy of the softmax.

    It is the log-normaliser less the mean logit. Both are taken about a pivot near the top, for
    the reason that `_normalise` gives.
    """
    assert sums.rest is not None and sums.moment is not None and sums.gap is not None
    assert row.pivot_loss is not None
    gap, moment = (x if scale is None else scale * x for x in (finite(sums.gap), sums.moment))
    near = gap > _NEAR
    moment += gap * jnp.where(near, -sums.rest, jnp.exp(gap))
    return jnp.where(near, row.pivot_loss, row.log_total) - moment * jnp.exp(-row.log_total)


def _normalise(gap: Array, rest: Array) -> tuple[Array, Array]:
    """`log(exp(gap) + rest)`, and the same less `gap`: the pivot's negative log-probability.

    A pivot near the top is factored out of the logarithm. Subtracting it afterwards would
    cancel every digit of a loss below 1e-7, and of its gradient.
    """
    near = gap > _NEAR
    anchor, below = jnp.where(near, gap, 0), jnp.where(near, 0, gap)
    log_excess = jnp.log1p(rest * jnp.exp(-anchor) + jnp.expm1(below))
    return log_excess + anchor, log_excess - below
