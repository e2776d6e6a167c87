"""From the losses of rows to the result: the sum, the mean's denominator and the metrics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax.faults import reported
from jaxloss._math.metrics import Metrics
from jaxloss._math.numerics import divide
from jaxloss._sharding.axes import Axes, packed
from jaxloss.typing import Reduction

NEGATIVE = (
    "a mean divides by the sum of its weights, so {} must not be negative; for signed ones, such "
    "as advantages, pass the denominator that you want, such as the number of rows, as normalizer="
)


class RowLosses(NamedTuple):
    """Per-row results, weighted, and 0 in ignored rows. The last three are for `Metrics`."""

    loss: Array
    share: Array  # The row's term in the mean's denominator.
    nll: Array | None = None
    correct: Array | None = None
    invalid: Array | None = None


def divides_by_weights(reduction: Reduction, normalizer: Any) -> bool:
    return reduction == "mean" and normalizer is None


def negative(name: str, found: Array) -> Array:
    """Reports the rows whose weight, called `name`, was `found` unfit for a mean's denominator.

    Weights of both signs can sum to anything, so that the mean has an arbitrary size and sign.
    """
    return reported(found, NEGATIVE.format(name))


def reduce_rows(
    losses: RowLosses, reduction: Reduction, normalizer: Array | None = None, batch_axes: Axes = ()
) -> tuple[Array, Metrics | None]:
    totals = jax.tree.map(lambda x: x.sum(dtype=losses.loss.dtype), losses)
    totals = packed(lax.psum, totals, batch_axes)

    metrics = None
    if totals.nll is not None and totals.correct is not None and totals.invalid is not None:
        invalid = totals.invalid.astype(jnp.int32)
        metrics = Metrics(totals.loss, totals.nll, totals.share, totals.correct, invalid)
        metrics = lax.stop_gradient(metrics)

    if reduction == "none":
        return losses.loss, metrics
    if reduction == "sum":
        return totals.loss, metrics
    return divide(totals.loss, totals.share if normalizer is None else normalizer), metrics
