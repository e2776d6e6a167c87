"""The dense kernel as a route to a block's statistics, which can also give the gradient."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.hopper.common import defer
from jaxloss._backends.hopper.partials import Found, Pull, RowInputs, complete
from jaxloss._math.numerics import leading
from jaxloss._math.stats import Block, Form, Frame, Peak, Sums


def measure(
    implementation: str | None, block: Block, pull: Pull | None = None, others: Any = None
) -> tuple[Frame, Sums, Any]:
    """The frame, the sums and, given `pull`, the gradient in the logits."""
    form, values, label = block.form, block.values, block.label
    assert label is not None
    classes = None if block.real is None else block.real.sum(dtype=jnp.int32)
    rows = RowInputs(label, block.scale, classes, None if pull is None else block.live, others)

    number: Any = (label, block.dtype)
    spread = number if form.spread else None
    wanted = Found(
        number,
        Sums(rest=number, spread=spread, span=spread, gap=number),
        Peak._make((number, (label, jnp.int32))) if form.peaks else None,
        None if pull is None else (values, values.dtype),
    )
    # `vmap` adds its axes in front.
    from_the_end = dataclasses.replace(form, axis=form.axis - values.ndim)
    found = defer(
        implementation, functools.partial(_kernel, from_the_end, pull), wanted, values, rows
    )
    return *complete(block, found), found.gradient


def _kernel(form: Form, pull: Pull | None, wanted: Found, values: Array, rows: RowInputs) -> Found:
    from jaxloss._backends.hopper import dense_kernel

    def per_row(x: Array) -> Array:
        return jnp.broadcast_to(leading(x, values.ndim), rows.label.shape) if x.ndim else x

    form = dataclasses.replace(form, axis=form.axis + values.ndim)
    return dense_kernel.run(form, pull, wanted, values, jax.tree.map(per_row, rows))
