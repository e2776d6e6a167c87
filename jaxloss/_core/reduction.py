"""From the losses of rows to the result: the sum, the mean's denominator and the metrics."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core.mesh import Axes, packed
from jaxloss._core.metrics import Metrics
from jaxloss._core.numerics import divide

REDUCTIONS = ("mean", "sum", "none")


class Rows(NamedTuple):
    """Weighted, and 0 in ignored rows. The last three are for metrics."""

    loss: Array
    share: Array
    nll: Array | None = None
    correct: Array | None = None
    invalid: Array | None = None


def reduce_rows(
    rows: Rows, reduction: str, normalizer: Array | None = None, batch_axes: Axes = ()
) -> tuple[Array, Metrics | None]:
    totals = Rows._make(None if x is None else x.sum(dtype=rows.loss.dtype) for x in rows)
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
    return divide(totals.loss, totals.share if normalizer is None else normalizer), metrics
