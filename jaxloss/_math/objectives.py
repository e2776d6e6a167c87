"""Each row's loss from its statistics, with smoothing and z-loss. Ordinary autodiff applies."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._math.numerics import poison, times
from jaxloss._math.stats import Sums, finite

# A target is near the top if its scaled distance from the shift exceeds this. See `_normalise`.
_NEAR = -1
_NO_PROBABILITY = -200  # Below this log-probability, 1 - p is 1 in float64 too.


class Objective(NamedTuple):
    loss: Array
    nll: Array  # The loss without smoothing and z-loss.
    mass: Array  # The sum over classes of the class weight times the label.
    log_total: Array  # `L` of `_math.stats`: logsumexp(z) minus the scaled shift.
    log_normaliser: Array  # logsumexp(z).
    all_masked: Array  # Every logit is -inf, so there is no softmax and the above are placeholders.
    has_terms: Array  # The mass or the loss is not 0. If also `all_masked`, the loss becomes NaN.
    target_nll: Array | None = None  # The target's negative log-probability.


def objective(
    sums: Sums,
    shift: Array,
    scale: Array | None,
    classes: int | Array,
    smoothing: Array | None,
    z_loss: Array | None,
) -> Objective:
    def scaled(distance: Array) -> Array:
        return distance if scale is None else times(scale, distance)

    def linear(weight: Array, distances: Array) -> Array:
        """A weighted sum of negative log-probabilities."""
        return -distances if sums.sum_exp_others is None else weight * log_total - scaled(distances)

    target_nll = None
    log_total = nll = mass = jnp.zeros_like(shift)
    all_masked = jnp.zeros_like(shift, bool)
    if sums.shifted_target is not None and sums.target_mass is not None:
        shifted_target = scaled(sums.shifted_target)
        target_nll = -shifted_target
        if sums.sum_exp_others is not None:
            all_masked = (sums.sum_exp_others == 0) & (shifted_target == -jnp.inf)
            log_total, target_nll = _normalise(
                jnp.where(all_masked, 0, shifted_target),
                sums.sum_exp_others,
                soft=sums.soft_sum is not None,
            )
        nll, mass = times(sums.target_mass, target_nll), sums.target_mass
    if sums.soft_sum is not None and sums.mass is not None:
        nll, mass = nll + linear(sums.mass, sums.soft_sum), mass + sums.mass

    loss = nll
    if smoothing is not None and sums.smoothing_sum is not None and sums.smoothing_mass is not None:
        uniform = linear(sums.smoothing_mass, sums.smoothing_sum) / classes
        loss = times(1 - smoothing, nll) + times(smoothing, uniform)
    log_normaliser = scaled(jnp.where(all_masked, 0, shift)) + log_total
    if z_loss is not None:
        loss += times(z_loss, jnp.where(all_masked, jnp.inf, log_normaliser**2))
    has_terms = (mass != 0) | (loss != 0)
    return Objective(loss, nll, mass, log_total, log_normaliser, all_masked, has_terms, target_nll)


def entropy(sums: Sums, row: Objective, scale: Array | None) -> Array:
    """The entropy of the softmax.

    It is the log-normaliser minus the mean logit. If the target is near the top, both are taken
    relative to its logit, to avoid the cancellation that `_normalise` describes.
    """
    assert sums.sum_exp_others is not None and sums.entropy_sum is not None
    assert sums.shifted_target is not None and row.target_nll is not None
    shifted_target, entropy_sum = (
        x if scale is None else scale * x for x in (finite(sums.shifted_target), sums.entropy_sum)
    )
    near = shifted_target > _NEAR
    entropy_sum += shifted_target * jnp.where(near, -sums.sum_exp_others, jnp.exp(shifted_target))
    return jnp.where(near, row.target_nll, row.log_total) - entropy_sum * jnp.exp(-row.log_total)


def focal(gamma: Array, log_prob: Array) -> Array:
    """`(1 - p)**gamma * -log(p)`, where `expm1` keeps the digits of `1 - p` on confident rows.

    For `gamma < 1` the power's derivative is infinite at `1 - p = 0`, although that of the whole
    product is 0. So where `1 - p` underflows, the power is a constant. Elsewhere it is split at
    a constant copy of `1 - p`, so that no derivative forms a negative power, which could overflow.
    """
    miss = -jnp.expm1(jnp.where(log_prob < _NO_PROBABILITY, _NO_PROBABILITY, log_prob))
    certain = miss < jnp.finfo(miss.dtype).tiny
    miss = jnp.where(certain, 1, miss)
    fixed = lax.stop_gradient(miss)
    power = jnp.where(certain & (gamma != 0), 0, fixed**gamma * (miss / fixed) ** gamma)
    return poison(times(power, 0 - log_prob), jnp.isnan(gamma))  # 1**NaN would be 1.


def _normalise(shifted_target: Array, sum_exp_others: Array, soft: bool) -> tuple[Array, Array]:
    """`L` of `_math.stats`, and `L - shifted_target`: the target's negative log-probability.

    If the target is near the top, its term is factored out of the logarithm. Subtracting it
    afterwards would cancel every digit of a loss below 1e-7, and of its gradient.

    Factoring gives `p` as `1 - (1 - p)` in the derivative. A class index subtracts 1 from that in
    any case, but a `soft` label may be as small as `p`, so there the target must also dominate.
    """
    near = shifted_target > _NEAR
    if soft:
        near &= sum_exp_others < 1
    anchor, below = jnp.where(near, shifted_target, 0), jnp.where(near, 0, shifted_target)
    # One of the two is 0, so one exponential serves for both. `power - 1` needs no `expm1`,
    # since a target that is not near has a loss of at least log 2.
    power = jnp.exp(below - anchor)
    log_excess = jnp.log1p(jnp.where(near, sum_exp_others * power, sum_exp_others + (power - 1)))
    return log_excess + anchor, log_excess - below
