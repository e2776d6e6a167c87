"""What the fused head reads off each token in one pass."""

from typing import NamedTuple

from jax import Array

from jaxloss._math.stats import keep

_IGNORED, _UNDEFINED = -100, -1


class TokenStats(NamedTuple):
    """The result of `linear_token_stats`. Each array has the batch shape.

    Attributes:
        log_prob: The label's log-probability.
        logsumexp: That of the final logits, after any soft-cap and temperature. So the label's own
            final logit is `log_prob + logsumexp`.
        entropy: That of the softmax, or None unless it was asked for.
        argmax: The most likely class in int32, with the lowest id on ties. Likewise None.

    Examples:
        >>> import jaxloss
        >>> found = jaxloss.linear_token_stats([[1.0]], [[0.0, 3.0]], [1])
        >>> print(f"{found.log_prob[0] + found.logsumexp[0]:.1f}", found.argmax)
        3.0 None
    """

    log_prob: Array
    logsumexp: Array
    entropy: Array | None = None
    argmax: Array | None = None


def checked_ids(ids: Array, row_mask: Array, undefined: Array) -> Array:
    """Classes that the head chose, with -100 for an ignored token and -1 for a NaN softmax."""
    return keep(row_mask, keep(~undefined, ids, _UNDEFINED), _IGNORED)
