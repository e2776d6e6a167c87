"""Calls the dense kernel for a block's statistics and, optionally, its gradient."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.hopper.common import Results, defer
from jaxloss._backends.hopper.partials import LossVjp, RowInputs, complete
from jaxloss._math.numerics import leading
from jaxloss._math.stats import Argmax, Block, Form, RowStats, Sums


def measure(
    implementation: str | None, block: Block, loss_vjp: LossVjp | None = None, others: Any = None
) -> tuple[RowStats, Any]:
    """The statistics and, given `loss_vjp`, the gradient in the logits."""
    form, values, label = block.form, block.values, block.label
    assert label is not None
    classes = None if block.class_mask is None else block.class_mask.sum(dtype=jnp.int32)
    rows = RowInputs(
        label, block.scale, classes, None if loss_vjp is None else block.row_mask, others
    )

    number: Any = (label, block.dtype)
    smoothing = number if form.smooths else None
    sums = Sums(number, smoothing_sum=smoothing, smoothing_mass=smoothing, shifted_target=number)
    argmax = Argmax._make((number, (label, jnp.int32))) if form.wants_argmax else None
    gradient = None if loss_vjp is None else (values, values.dtype)
    wanted = Results(RowStats(sums, number, argmax=argmax), gradient)
    # The class axis is counted from the end, because `vmap` adds its axes in front.
    from_the_end = dataclasses.replace(form, axis=form.axis - values.ndim)
    found = defer(
        implementation, functools.partial(_kernel, from_the_end, loss_vjp), wanted, values, rows
    )
    return complete(block, found.rows), found.matrix


def _kernel(
    form: Form, loss_vjp: LossVjp | None, wanted: Results, values: Array, rows: RowInputs
) -> Results:
    from jaxloss._backends.hopper import dense_kernel

    def per_row(x: Array) -> Array:
        return jnp.broadcast_to(leading(x, values.ndim), rows.label.shape) if x.ndim else x

    form = dataclasses.replace(form, axis=form.axis + values.ndim)
    return dense_kernel.run(form, loss_vjp, wanted, values, jax.tree.map(per_row, rows))
