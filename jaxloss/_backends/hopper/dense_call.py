"""Calls the dense kernel for a block's statistics and, optionally, its gradient."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends import choice
from jaxloss._backends.hopper.common import Fallback, Results, defer
from jaxloss._backends.hopper.partials import LossVjp, RowInputs, complete
from jaxloss._backends.xla_gpu.gradient import gradient
from jaxloss._jax.wanted import only
from jaxloss._math.numerics import leading
from jaxloss._math.stats import Argmax, Block, Form, RowStats, Sums, Want, columns
from jaxloss._sharding.layout import Parts


def measure(
    implementation: str | None,
    block: Block,
    parts: Parts,
    in_xla: Callable[[Parts, Block], RowStats],
    loss_vjp: LossVjp | None = None,
    others: Any = None,
) -> tuple[RowStats, Any]:
    """The statistics and, given `loss_vjp`, the gradient in the logits.

    Unless the kernel was asked for by name, `in_xla` may take its place when the call is lowered.
    """
    form, values, soft = block.form, block.values, block.soft
    if soft is not None and soft.dtype.itemsize > block.dtype.itemsize:
        soft = soft.astype(block.dtype)
    classes = None if block.class_mask is None else block.class_mask.sum(dtype=jnp.int32)
    row_mask = None if loss_vjp is None and soft is None else block.row_mask
    rows = RowInputs(block.label, block.scale, classes, row_mask, others)

    matrix = None if loss_vjp is None else (values, values.dtype)
    wanted = Results(_written(form, (rows.model, block.dtype), (rows.model, jnp.int32)), matrix)
    # The class axis is counted from the end, because `vmap` adds its axes in front.
    from_the_end = dataclasses.replace(form, axis=form.axis - values.ndim)
    kernel = functools.partial(_kernel, from_the_end, loss_vjp)
    fallback = Fallback(
        functools.partial(_without_kernel, form, parts, in_xla, loss_vjp),
        values.ndim,
        functools.partial(choice.leaves_to_xla, jax.typeof(values)),
        from_the_end.axis,
        1 if soft is None else 2,
    )
    found = defer(implementation, kernel, wanted, values, soft, rows, fallback=fallback)
    return complete(block, found.rows), found.matrix


def _written(form: Form, number: Any, index: Any) -> RowStats:
    """The statistics that the kernel writes, as a tree of `number` and, for columns, `index`."""
    smoothing, entropy = (number if x else None for x in (form.smooths, form.wants_entropy))
    sums = Sums(number, shifted_target=number, entropy_sum=entropy)
    sums = sums._replace(smoothing_sum=smoothing, smoothing_mass=smoothing)
    argmax = Argmax(number, index) if form.wants_argmax else None
    if Want.SOFT_LABELS not in form.wants:
        return RowStats(sums, number, argmax=argmax)
    sums = sums._replace(soft_sum=number, mass=number, target_mass=number, has_target=number)
    return RowStats(sums, number, index, argmax, soft_argmax=argmax, top=number)


def _without_kernel(
    form: Form,
    parts: Parts,
    in_xla: Any,
    loss_vjp: LossVjp | None,
    values: Array,
    soft: Array | None,
    rows: RowInputs,
) -> Results:
    class_mask = None if rows.classes is None else columns(values, form.axis) < rows.classes
    row_mask = jnp.ones_like(rows.label, bool) if rows.row_mask is None else rows.row_mask
    block = Block(values, rows.label, soft, None, rows.scale, row_mask, class_mask, form)
    row = in_xla(parts, block)
    written = only(_written(form, True, True), row)
    matrix = (
        None
        if loss_vjp is None
        else gradient(parts, block, row, loss_vjp(row.shift, written.sums, rows))
    )
    return Results(written, matrix)


def _kernel(
    form: Form,
    loss_vjp: LossVjp | None,
    wanted: Results,
    values: Array,
    soft: Array | None,
    rows: RowInputs,
) -> Results:
    from jaxloss._backends.hopper import dense_kernel

    def per_row(x: Array) -> Array:
        return jnp.broadcast_to(leading(x, values.ndim), rows.model.shape) if x.ndim else x

    form = dataclasses.replace(form, axis=form.axis + values.ndim)
    return dense_kernel.run(form, loss_vjp, wanted, (values, soft), jax.tree.map(per_row, rows))
