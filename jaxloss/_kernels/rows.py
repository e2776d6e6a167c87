"""The dense kernel as a route to a block's statistics, which can also give the gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._core import block as blocks
from jaxloss._core.block import Block, Form, Frame, Peak, Sums, keep
from jaxloss._core.checks import MOST_ALONG_AXIS
from jaxloss._core.segments import leading
from jaxloss._core.shards import Route
from jaxloss._kernels.choice import THREADS, defer, on_cuda, use_kernel

BY_CLASS = "takes class_weights or label_smoothing, but not both"

_FEWEST_ROWS = 64
_MOST_INNER_CLASSES = 256


class RowInputs(NamedTuple):
    """Each leaf has a value for each row, or one for all."""

    label: Any  # None where a tile is known to hold none.
    scale: Array | None
    classes: Array | None  # Later columns are padding.
    live: Any = None  # This and `others` are for the gradient.
    others: Any = None


class Found(NamedTuple):
    """What the kernel writes. Dead rows are arbitrary, as is the gap of a pivot held elsewhere."""

    shift: Any
    sums: Sums
    peak: Peak | None
    gradient: Any


Pull = Callable[[Array, Sums, RowInputs], Sums]
"""The cotangent of a row's sums, from its shift and those sums. It runs inside the kernel."""


def takes(implementation: str | None, logits: Any, axis: int, soft: bool, by_class: bool) -> bool:
    """Whether the kernel runs. `by_class` means that smoothing has a weight for each class."""
    lack = None
    if soft:
        lack = "takes class indices, not soft labels"
    elif by_class:
        lack = BY_CLASS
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
    by_class = form.spread and block.class_weights is not None
    if form.kind != "logits" or not takes(implementation, block.values, form.axis, soft, by_class):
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


def complete(block: Block, found: Found) -> tuple[Frame, Sums]:
    """The frame and sums of a block, from what a kernel found."""
    assert block.label is not None and found.sums.gap is not None
    frame = Frame(keep(block.live, found.shift), block.label, found.peak, None)
    sums = blocks.with_pivot(found.sums, blocks.widened(block), frame, masked=False)
    # The kernel's gap spares XLA a look-up in every row.
    return frame, sums._replace(gap=keep(blocks.holds(block, block.label), found.sums.gap))


def _kernel(form: Form, pull: Pull | None, wanted: Found, values: Array, rows: RowInputs) -> Found:
    from jaxloss._kernels.mosaic import dense

    def per_row(x: Array) -> Array:
        return jnp.broadcast_to(leading(x, values.ndim), rows.label.shape) if x.ndim else x

    form = dataclasses.replace(form, axis=form.axis + values.ndim)
    return dense.run(form, pull, wanted, values, jax.tree.map(per_row, rows))
