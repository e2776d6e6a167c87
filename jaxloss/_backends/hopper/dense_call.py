"""Calls the dense kernel for a block's statistics and, optionally, its gradient."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.hopper.common import defer
from jaxloss._backends.hopper.partials import Found, LossVjp, RowInputs, complete
from jaxloss._math.numerics import leading
from jaxloss._math.stats import Argmax, Block, Form, Frame, Sums


def measure(
    implementation: str | None, block: Block, loss_vjp: LossVjp | None = None, others: Any = None
) -> tuple[Frame, Sums, Any]:
    """The frame, the sums and, given `loss_vjp`, the gradient in the logits."""
    form, values, label = block.form, block.values, block.label
    assert label is not None
    classes = None if block.class_mask is None else block.class_mask.sum(dtype=jnp.int32)
    rows = RowInputs(
        label, block.scale, classes, None if loss_vjp is None else block.row_mask, others
    )

    number: Any = (label, block.dtype)
    smoothing_sum = number if form.smooths else None
    wanted = Found(
        number,
        Sums(
            sum_exp_others=number,
            smoothing_sum=smoothing_sum,
            smoothing_mass=smoothing_sum,
            shifted_target=number,
        ),
        Argmax._make((number, (label, jnp.int32))) if form.wants_argmax else None,
        None if loss_vjp is None else (values, values.dtype),
    )
    # The class axis is counted from the end, because `vmap` adds its axes in front.
    from_the_end = dataclasses.replace(form, axis=form.axis - values.ndim)
    found = defer(
        implementation, functools.partial(_kernel, from_the_end, loss_vjp), wanted, values, rows
    )
    return *complete(block, found), found.gradient


def _kernel(
    form: Form, loss_vjp: LossVjp | None, wanted: Found, values: Array, rows: RowInputs
) -> Found:
    from jaxloss._backends.hopper import dense_kernel

    def per_row(x: Array) -> Array:
        return jnp.broadcast_to(leading(x, values.ndim), rows.label.shape) if x.ndim else x

    form = dataclasses.replace(form, axis=form.axis + values.ndim)
    return dense_kernel.run(form, loss_vjp, wanted, values, jax.tree.map(per_row, rows))
