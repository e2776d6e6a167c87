"""A row's softmax, seen as K + 1 *outcomes*: K picked classes, and all the others together.

In the notation of `_math.stats`, let `E` and the shift `m` belong to the others alone, and let `M`
be the larger of `m` and the picked scores. The outcomes are then a softmax over the K + 1 logits

    c * (s[k] - M)  for each picked class,  and  c * (m - M) + log(E)  for the others.

The others' probability is never 1 minus a sum, so it keeps its digits however small it is.

Arrays here are `[rows, K]` or `[rows, K + 1]`. A slot that is not `filled` has probability 0.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._math.numerics import poison, times
from jaxloss._math.stats import Form, RowStats, columns, distance_from, finite, keep, score
from jaxloss.typing import Divergence, Tail

# The most by which rounding can put a teacher's mass above 1. A bfloat16 log-probability near -10
# is off by up to 3% of its probability.
MOST_EXCESS = 0.05
EXCESS = (
    'with tail="bucket", teacher_log_probs must be log-probabilities, whose exponentials sum to at '
    'most 1; take the logarithm of probabilities, and for raw logits pass tail="renormalize"'
)
_NOISE = 1e-5  # A mass that float32 log-probabilities may leave out by rounding alone.
_BANNED = -80  # Below this log-probability, a class has been masked, or may as well have been.


def scaled_distance(scores: Array, shift: Array, scale: Array | None, form: Form) -> Array:
    distance = distance_from(shift, scores, scale, form.needs_tanh_tie_fix)
    return distance if scale is None else times(scale, distance)


def outcome_logits(
    picked: Array, filled: Array, others: RowStats, scale: Array | None, form: Form
) -> Array:
    """The K + 1 logits above, from the `picked` logits and the statistics of the `others`."""
    scores, total = score(picked, form), others.sums.sum_exp_others
    assert total is not None
    top = jnp.maximum(keep(filled, scores, -jnp.inf).max(1, keepdims=True), others.shift)
    first, last = (
        scaled_distance(x, lax.stop_gradient(top), scale, form) for x in (scores, others.shift)
    )
    last += jnp.log(keep(total != 0, total, 1))
    return jnp.concatenate([keep(filled, first, -jnp.inf), keep(total != 0, last, -jnp.inf)], 1)


def log_softmax(logits: Array) -> Array:
    """The largest entry stays out of the sum, so its tiny result and gradient keep their digits."""
    leads = _leads(logits)
    distance = keep(~leads, logits - keep(leads, logits).sum(1, keepdims=True))
    return distance - jnp.log1p(keep(~leads, jnp.exp(distance)).sum(1, keepdims=True))


def missing_mass(log_probs: Array) -> Array:
    """`1 - sum(exp(log_probs))`, with the digits of a largest entry that is close to 0."""
    terms = jnp.where(_leads(log_probs), jnp.expm1(log_probs), jnp.exp(log_probs))
    return -terms.sum(1, keepdims=True)


def _rounding_of_mass(log_probs: Array, stored: np.dtype) -> Array:
    """A bound on the error of `missing_mass`, for log-probabilities that were held as `stored`.

    A relative error `e` in `log p` moves `p` by `e * p * -log p`, which sums to `e` times the
    entropy.
    """
    entropy = -(jnp.exp(log_probs) * finite(log_probs)).sum(1, keepdims=True)
    return _NOISE + float(jnp.finfo(stored).eps) * entropy


def with_tails(
    teacher: Array,
    student: Array,
    complete: Array,
    tail: Tail,
    divergence: Divergence,
    stored: np.dtype,
) -> tuple[Array, Array]:
    """`log p` and `log q` over the outcomes that the `Tail` called `tail` compares.

    `teacher` has K log-probabilities, -inf in empty slots, and `student` has `outcome_logits`.
    `complete` is true for a row whose picked classes are all the classes. `stored` is the type in
    which the caller held the teacher.
    """
    if tail == "renormalize":
        picked, others = student[:, :-1], student[:, -1:]
        none = poison(jnp.zeros_like(others), jnp.isnan(others)) - jnp.inf
        student = jnp.concatenate([picked, none], 1)
    log_q, mass = log_softmax(student), jnp.zeros_like(teacher[:, :1])
    if tail == "bucket":
        mass = missing_mass(teacher)
        if divergence == "reverse_kl":
            # A mass of 0 would make this divergence infinite. All that is known of one that came
            # out at 0 or below is that it is as small as the rounding error, which stands in.
            mass = jnp.where(mass > 0, mass, jnp.maximum(-mass, jnp.finfo(mass.dtype).eps / 2))
        # The other divergence multiplies the mass by the student's log-probability of the others,
        # which a mask puts at -1e9 or -inf. A mass within rounding error of 0 is no evidence that
        # the teacher has one, so it is dropped where the student has none.
        noise = (log_q[:, -1:] < _BANNED) & (mass < _rounding_of_mass(teacher, stored))
        mass = keep(~(complete | noise), jnp.maximum(mass, 0))
    return log_softmax(jnp.concatenate([teacher, jnp.log(mass)], 1)), log_q


def _leads(x: Array) -> Array:
    return columns(x, 1) == lax.argmax(x, 1, np.int32)[:, None]
