"""The back end that calls the dense kernel for a block's statistics, and any gradient."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.base import LossVjp, lacks
from jaxloss._backends.hopper.common import THREADS, Fallback, Written, defer, kernel_declines
from jaxloss._backends.hopper.partials import RowInputs, complete
from jaxloss._backends.report import report_choice
from jaxloss._backends.xla import dense as xla
from jaxloss._backends.xla.gradient import gradient
from jaxloss._checks import MOSAIC_GPU, MOST_ALONG_AXIS
from jaxloss._jax.origin import IN_MEMORY, SPLIT, UNKNOWN
from jaxloss._jax.wanted import only
from jaxloss._math.numerics import leading
from jaxloss._math.stats import Argmax, Block, Form, RowStats, Sums, Want, columns
from jaxloss._sharding.layout import Parts
from jaxloss.typing import Implementation

_FEWEST_ROWS, _MOST_INNER_CLASSES = 64, 256
# In one pass the kernel also differentiates the loss itself, with a `log1p` that is accurate enough
# for the gradient of cross entropy, but not for an arbitrary formula.
_ONE_PASS = Want.CLASS_WEIGHTS | Want.ARGMAX | Want.SMOOTHING | Want.SOFT_LABELS
_ABILITIES = _ONE_PASS | Want.SOFTMAX | Want.FORMULA | Want.ENTROPY


@dataclasses.dataclass(frozen=True)
class HopperDense:
    """A `DenseBackend`. Unless it was named, XLA may take its place when the call is lowered."""

    name: ClassVar[str] = MOSAIC_GPU
    one_pass: ClassVar[Want | None] = _ONE_PASS

    def declines(
        self, values: Any, form: Form, implementation: Implementation | None
    ) -> str | None:
        if form.kind != "logits":
            return "takes only logits"
        cannot, slower, shape, axis = lacks(_ABILITIES, form.wants), None, values.shape, form.axis
        if isinstance(values.size, int):
            outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            if outer * inner > MOST_ALONG_AXIS:
                cannot = cannot or "takes at most 2**30 rows"
            if inner == 1 and outer < _FEWEST_ROWS:
                slower = f"cannot fill the GPU with under {_FEWEST_ROWS} rows"
            elif inner != 1 and (inner < THREADS or shape[axis] > _MOST_INNER_CLASSES):
                slower = "would have to transpose the class axis"
        # Whether Auto axes leave the classes whole is found out when the program is lowered.
        return kernel_declines(implementation, values, values.size, cannot, slower, tries_auto=True)

    def measure(
        self,
        block: Block,
        parts: Parts,
        implementation: Implementation | None,
        loss_vjp: LossVjp | None = None,
        others: Any = None,
    ) -> tuple[RowStats, Array | None]:
        form, values, soft = block.form, block.values, block.soft
        if soft is not None and soft.dtype.itemsize > block.dtype.itemsize:
            soft = soft.astype(block.dtype)
        classes = None if block.class_mask is None else block.class_mask.sum(dtype=jnp.int32)
        row_mask = None if loss_vjp is None and soft is None else block.row_mask
        rows = RowInputs(block.label, block.scale, classes, row_mask, others)

        matrix = None if loss_vjp is None else (values, values.dtype)
        wanted = Written(_written(form, (rows.model, block.dtype), (rows.model, jnp.int32)), matrix)
        # The class axis is counted from the end, because `vmap` adds its axes in front.
        from_the_end = dataclasses.replace(form, axis=form.axis - values.ndim)
        kernel = functools.partial(_kernel, from_the_end, loss_vjp)
        fallback = Fallback(
            functools.partial(_without_kernel, form, parts, loss_vjp),
            values.ndim,
            functools.partial(_leaves_to_xla, jax.typeof(values)),
            from_the_end.axis,
            1 if soft is None else 2,
        )
        found = defer(implementation, kernel, wanted, values, soft, rows, fallback=fallback)
        return complete(block, found.rows), found.matrix


def _leaves_to_xla(logits: Any, *origins: str) -> bool:
    """Whether the kernel steps back, once the `_jax.origin` of its inputs is known.

    XLA fuses a cast, a slice or any arithmetic on the logits into its own loss, and their
    derivatives into its gradient. For a kernel it would have to write each of them to memory, which
    costs more than the kernel saves. The same goes for soft labels that are computed on the way.
    """
    pairs = zip(("logits", "soft labels"), origins, strict=False)
    name, origin = next((pair for pair in pairs if pair[1] not in IN_MEMORY), (None, None))
    if origin is None:
        return False
    made = "the caller of this function" if origin == UNKNOWN else f'a "{origin}"'
    reason = f"might make XLA copy {name} that come from {made}"
    if origin == SPLIT:
        reason = "cannot see that the program's devices leave the classes whole"
    report_choice("logits", logits, "xla", {MOSAIC_GPU: reason})
    return True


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
    loss_vjp: LossVjp | None,
    values: Array,
    soft: Array | None,
    rows: RowInputs,
) -> Written:
    class_mask = None if rows.classes is None else columns(values, form.axis) < rows.classes
    row_mask = jnp.ones_like(rows.label, bool) if rows.row_mask is None else rows.row_mask
    block = Block(values, rows.label, soft, None, rows.scale, row_mask, class_mask, form)
    row = xla.measure(parts, block)
    written = only(_written(form, True, True), row)
    matrix = (
        None
        if loss_vjp is None
        else gradient(
            parts, block, row, loss_vjp(row.shift, written.sums, rows.row_mask, rows.others)
        )
    )
    return Written(written, matrix)


def _kernel(
    form: Form,
    loss_vjp: LossVjp | None,
    wanted: Written,
    values: Array,
    soft: Array | None,
    rows: RowInputs,
) -> Written:
    from jaxloss._backends.hopper import dense_kernel

    def per_row(x: Array) -> Array:
        return jnp.broadcast_to(leading(x, values.ndim), rows.model.shape) if x.ndim else x

    form = dataclasses.replace(form, axis=form.axis + values.ndim)
    return dense_kernel.run(form, loss_vjp, wanted, (values, soft), jax.tree.map(per_row, rows))
