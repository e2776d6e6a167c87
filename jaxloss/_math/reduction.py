"""From the losses of rows to the result: the sum, the mean's denominator and the metrics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax.faults import reported
from jaxloss._math.metrics import Metrics
from jaxloss._math.numerics import divide, poison
from jaxloss._sharding.axes import Axes, packed

CANCELLING = (
    "the weights of a mean sum to about 0 or less, so it cannot divide by their sum; "
    "pass the denominator that you want, such as the number of rows, as normalizer="
)


class Rows(NamedTuple):
    """Per-row results, weighted, and 0 in ignored rows. The last three are for `Metrics`."""

    loss: Array
    share: Array  # The row's term in the mean's denominator.
    signed: tuple[tuple[Array, Array], ...] = ()  # Per-row (total, magnitude) for `cancels`.
    nll: Array | None = None
    correct: Array | None = None
    invalid: Array | None = None


def cancels(total: Any, magnitude: Any) -> Any:
    """Whether weights with this sum, and this sum of absolute values, are unfit to divide by.

    Centred advantages sum to rounding noise, taken to be at most 1e-3 of the magnitude. A negative
    sum would reverse the gradient.
    """
    return (total < magnitude) & (total <= 1e-3 * magnitude)


def reduce_rows(
    rows: Rows, reduction: str, normalizer: Array | None = None, batch_axes: Axes = ()
) -> tuple[Array, Metrics | None]:
    signed = lax.stop_gradient(rows.signed) if reduction == "mean" and normalizer is None else ()
    totals = jax.tree.map(lambda x: x.sum(dtype=rows.loss.dtype), rows._replace(signed=signed))
    totals = packed(lax.psum, totals, batch_axes)

    metrics = None
    if totals.nll is not None and totals.correct is not None and totals.invalid is not None:
        invalid = totals.invalid.astype(jnp.int32)
        metrics = Metrics(totals.loss, totals.nll, totals.share, totals.correct, invalid)
        metrics = lax.stop_gradient(metrics)

    if reduction == "none":
        return rows.loss, metrics
    if reduction == "sum":
        return totals.loss, metrics
    mean = divide(totals.loss, totals.share if normalizer is None else normalizer)
    for total, magnitude in totals.signed:
        mean = poison(mean, reported(cancels(total, magnitude), CANCELLING))
    return mean, metrics
