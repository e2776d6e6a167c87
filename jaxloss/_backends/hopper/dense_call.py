"""The dense kernel as a route to a block's statistics, which can also give the gradient."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.choice import SMOOTHS_BY_CLASS, use_kernel
from jaxloss._backends.hopper.common import THREADS, defer, on_cuda
from jaxloss._backends.hopper.partials import Found, Pull, RowInputs, complete
from jaxloss._checks import MOST_ALONG_AXIS
from jaxloss._math.numerics import leading
from jaxloss._math.stats import Block, Form, Frame, Peak, Route, Sums

_FEWEST_ROWS = 64
_MOST_INNER_CLASSES = 256


def takes(
    implementation: str | None, logits: Any, axis: int, soft: bool, smooths_by_class: bool
) -> bool:
    """Whether the kernel runs."""
    lack = None
    if soft:
        lack = "takes class indices, not soft labels"
    elif smooths_by_class:
        lack = SMOOTHS_BY_CLASS
    elif isinstance(logits.size, int) and logits.size > MOST_ALONG_AXIS * logits.shape[axis]:
        lack = "takes at most 2**30 rows"
    return use_kernel(implementation, logits, lack, lambda: _is_faster(logits.shape, axis))


def _is_faster(shape: tuple[int, ...], axis: int) -> bool:
    """XLA wins where the kernel has too few rows to fill the GPU, or would have to transpose."""
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if inner == 1:
        return outer >= _FEWEST_ROWS
    return inner >= THREADS and shape[axis] <= _MOST_INNER_CLASSES


def route(implementation: str | None, portable: Route, block: Block) -> tuple[Frame, Sums]:
    """The statistics of a block whose classes lie on one device."""
    form, soft = block.form, block.soft is not None
    smooths_by_class = form.spread and block.class_weights is not None
    if form.kind != "logits" or not takes(
        implementation, block.values, form.axis, soft, smooths_by_class
    ):
        return portable(block)
    return on_cuda(
        implementation, lambda: measure(implementation, block)[:2], lambda: portable(block)
    )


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
