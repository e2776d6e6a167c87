"""Runs a loss on each shard of the fused head."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType

from jaxloss._backends.choice import NEEDS_LOGITS, HeadChoice, choose_for_head
from jaxloss._backends.hopper.common import on_cuda
from jaxloss._backends.hopper.head_call import HeadKernel
from jaxloss._backends.report import reporting_jit
from jaxloss._drivers.head import schedules
from jaxloss._drivers.head.placement import Placement, unshared
from jaxloss._drivers.head.shards import on_shards
from jaxloss._drivers.head.strips import Masks
from jaxloss._drivers.head.tile import ByClass, ByToken, Extras, Operands, Shortcut
from jaxloss._drivers.head.tiling import Sizes
from jaxloss._drivers.stages import canonicalise, describe_columns, to_rows
from jaxloss._jax.mapped import mapped_alike, refusing_spmd_names, vmap_axis_sizes
from jaxloss._jax.target import warning_if_split
from jaxloss._math.options import Inputs, Options, within_range
from jaxloss._math.product import Matmuls
from jaxloss._math.reduction import reduce_rows
from jaxloss._math.stats import keep
from jaxloss._math.targets import Targets, for_each_row
from jaxloss._sharding.axes import Axes, is_summed
from jaxloss._sharding.layout import axes_of, count_shards, mesh_of, on_mesh, place, shown_layout

_NO_MESH = unshared("its inputs show no mesh", "pass mesh= or use jax.set_mesh")


class Arrays(NamedTuple):
    """The first three hold the student's, then any teacher's. The last three go to `ByToken`."""

    hidden: tuple[Any, ...]
    weight: tuple[Any, ...]
    bias: tuple[Any, ...]
    adapter: tuple[Any, Any] | None
    temperature: Any
    ids: Any = None
    teacher: Any = None


@dataclasses.dataclass(frozen=True)
class HeadPlan:
    """The head's static options, beyond those in `Options`."""

    matmuls: tuple[Matmuls, ...]
    chunk_size: int | None
    schedule: str | None
    placement: Placement | None
    kernel_cannot: str | None  # Why the kernel cannot take these arguments, if so.
    reduce_dtype: np.dtype | None
    several: bool = False  # A token's results have a last dimension.


@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's part of the head, with its tokens in one dimension."""

    operands: Operands
    class_mask: Array | None
    head: HeadPlan
    widened: tuple[bool, bool]  # The hidden states and the weight; see `shards.py`.
    weight_dtype: np.dtype  # As the caller holds it.
    choice: HeadChoice

    @property
    def targets(self) -> Targets:
        return self.operands.extras.by_token.targets

    @property
    def options(self) -> Options:
        return self.operands.extras.options

    @property
    def kernel(self) -> HeadKernel | None:
        if not self.choice.kernel:
            return None
        return HeadKernel(self.options.implementation, bool(self.options.vocab_axes))

    def with_by_token(self, **changes: Any) -> "Shard":
        extras = self.operands.extras
        extras = extras._replace(by_token=extras.by_token._replace(**changes))
        return dataclasses.replace(self, operands=self.operands._replace(extras=extras))

    def sizes(self) -> Sizes:
        head, weight, kernel = self.head, self.operands.weight[0], self.kernel
        tokens, features = self.operands.hidden[0].shape
        narrowed = (
            jax.typeof(weight).update(dtype=head.matmuls[0].dtype) if self.widened[1] else weight
        )
        return Sizes(
            tokens,
            features,
            weight.shape[head.matmuls[0].class_axis],
            matmuls=head.matmuls,
            weight_dtype=self.weight_dtype,
            summed=is_summed(weight, self.operands)
            or weight.dtype.itemsize > self.weight_dtype.itemsize,
            on_cpu=self.choice.on_cpu,
            chunk=head.chunk_size,
            kernel=kernel is not None,
            copied=kernel is not None and kernel.copies(narrowed, head.matmuls[0]),
            needs_logits=bool(self.options.wants & NEEDS_LOGITS),
        )

    def reduced(self, loss: Array) -> tuple[Array | None, Array | None]:
        """`run_head`'s pair, for weighted losses whose mean divides by the tokens' weights."""
        options, rows = self.options, to_rows(loss, None, self.targets)
        loss, _ = reduce_rows(rows, options.reduction, options.normalizer, options.batch_axes)
        return (loss, None) if options.reduction == "none" else (None, loss)

    def run(self, shortcut: Shortcut) -> tuple[Any, Any]:
        """Returns the outputs and aux of its work. The "fast" schedule sums the outputs."""
        masks, schedule = Masks(self.targets.row_mask, self.class_mask), self.choice.schedule
        if schedule == "unfused":
            return schedules.at_once(shortcut.work, self.head.matmuls, self.operands, masks)
        tilings = self.sizes().tilings(schedule, default=self.head.schedule is None)
        projects = self.head.schedule in (None, "stored")
        sizes = vmap_axis_sizes(shortcut.axes)
        plan = schedules.Plan(
            shortcut, tilings, schedule == "stored", projects, sizes, self.widened
        )
        run = schedules.fast if schedule == "fast" else schedules.by_token
        return run(plan, self.operands, masks)


@reporting_jit("on_shard", "head")
def run_head(
    on_shard: Callable[[Shard], tuple[Any, Any]],
    arrays: Arrays,
    inputs: Inputs,
    head: HeadPlan,
) -> tuple[Any, Any]:
    """Runs `on_shard` on each device's `Shard`.

    It returns a pair: results for each token, and totals. The first get the batch shape back here,
    and keep their last dimension only if `head.several`.
    """
    placement, axes = head.placement, tuple(matmul.class_axis for matmul in head.matmuls)
    mesh = mesh_of((arrays, inputs)) if placement is None else placement.mesh
    width, dtype = arrays.weight[0].shape[axes[0]], head.matmuls[0].compute_dtype

    def local(operands: Operands, vocab_axes: Axes, batch_axes: Axes, widened: Any) -> Any:
        by_token, (by_class, class_mask), (given, a) = operands.extras
        options = given.replace(
            form=dataclasses.replace(given.form, axis=1),
            vocab_axes=given.vocab_axes + vocab_axes,
            batch_axes=given.batch_axes + batch_axes,
        )
        if a is not None:
            if operands.hidden[0].dtype.itemsize < dtype.itemsize:
                # Widened, so that the two parts of its gradient are added before they are rounded.
                wide = operands.hidden[0].astype(dtype), *operands.hidden[1:]
                operands, widened = operands._replace(hidden=wide), (True, widened[1])
            arguments = by_token.targets.row_mask, operands.hidden[0], a
            by_token = by_token._replace(low_rank=_low_rank(head.matmuls[0], *arguments))
        operands = operands._replace(extras=Extras(by_token, by_class, options))
        classes, matmul_type = operands.weight[0].shape[axes[0]], head.matmuls[0].dtype
        shard = functools.partial(
            Shard, operands, class_mask, head, widened, arrays.weight[0].dtype
        )
        choice, elsewhere = choose_for_head(
            tuple(x.astype(m.dtype) for x, m in zip(operands.hidden, head.matmuls, strict=True)),
            classes,
            matmul_type,
            options,
            asked=head.schedule,
            cannot=head.kernel_cannot,
            held=lambda choice: shard(choice).sizes().held(),
        )
        if elsewhere is None:
            return on_shard(shard(choice))
        first, second = (functools.partial(on_shard, shard(x)) for x in (choice, elsewhere))
        if choice.kernel:
            return on_cuda(options.implementation, operands.hidden[0], first, second)
        return lax.platform_dependent(cpu=first, default=second)

    with on_mesh(mesh):
        hidden = tuple(place(x, shown_layout(x), mesh) for x in arrays.hidden)
        inputs = inputs._replace(values=hidden[0])
        targets, class_weights, options = canonicalise(inputs, dtype, width)
        if jax.sharding.get_abstract_mesh().empty:
            targets = targets._replace(row_mask=warning_if_split(targets.row_mask, _NO_MESH))
        elif axes_of(mesh, AxisType.Explicit):
            # JAX cannot stack or index an array that the examples of a `vmap` share together with
            # one whose examples are split. All results depend on the mask, so this maps them all.
            given = jax.tree.map(lax.stop_gradient, (arrays, targets))
            targets = targets._replace(row_mask=mapped_alike(targets.row_mask, given))
        if placement is not None:
            targets = targets._replace(
                row_mask=refusing_spmd_names(targets.row_mask, placement.taken)
            )
        column = lax.broadcasted_iota(jnp.int32, (1, width), 1)
        first, class_mask, class_weights = describe_columns(column, 1, class_weights, options)
        if class_mask is None and placement and width % count_shards(mesh, placement.classes):
            class_mask = jnp.ones((1, width), bool)
        by_token = _by_token(arrays, hidden[0], targets, dtype)
        a, b = jax.tree.map(head.matmuls[0].as_operand, arrays.adapter or (None, None))
        b = None if b is None else keep(class_mask, b)
        biases = (arrays.bias[0], *lax.stop_gradient(arrays.bias[1:]), None)[:2]
        bias, teacher_bias = jax.tree.map(
            lambda x: _to_width(x.astype(dtype)[None], 1, width), biases
        )
        by_class = ByClass(column + first, bias, class_weights, teacher_bias, b), class_mask
        teachers = lax.stop_gradient((hidden[1:], arrays.weight[1:]))
        weights = (_to_width(x, at, width) for x, at in zip(teachers[1], axes[1:], strict=True))
        extras = Extras(by_token, by_class, (options, a))
        operands = Operands((hidden[0], *teachers[0]), (arrays.weight[0], *weights), extras)
    # "lean" rounds each strip of the weight's gradient, so that it never holds all of it unrounded.
    narrow = head.schedule == "lean" and arrays.weight[0].dtype == head.matmuls[0].dtype
    widens = (
        not narrow or head.reduce_dtype is not None or bool(placement and any(placement.stored))
    )
    each, totals = on_shards(local, placement, operands, head.matmuls, head.reduce_dtype, widens)
    return (each if head.several else jax.tree.map(lambda x: x.squeeze(-1), each)), totals


@functools.partial(jax.checkpoint, static_argnums=0)  # Or the masked copy would be kept.
def _low_rank(matmuls: Matmuls, row_mask: Array, hidden: Array, a: Array) -> Array:
    return matmuls.wide_dot(keep(row_mask, hidden), a)


def _by_token(arrays: Arrays, hidden: Array, targets: Targets, dtype: Any) -> ByToken:
    temperature = arrays.temperature
    if temperature is not None:
        temperature = for_each_row(temperature.astype(dtype), hidden, hidden.ndim - 1)
        temperature = within_range("temperature", keep(targets.row_mask, temperature, 1))
    teacher = None if arrays.teacher is None else lax.stop_gradient(arrays.teacher).astype(dtype)
    layout, mesh = shown_layout(hidden)[:-1], mesh_of(hidden)
    ids, teacher = jax.tree.map(lambda x: place(x, layout, mesh), (arrays.ids, teacher))
    return ByToken(targets, temperature, None, ids, teacher)


def _to_width(weight: Array, axis: int, width: int) -> Array:
    """A teacher's weight or bias, with as much padding as the student's."""
    if weight.shape[axis] == width:
        return weight
    widths = [(0, width - size if i == axis else 0, 0) for i, size in enumerate(weight.shape)]
    return lax.pad(place(weight, (), mesh_of(weight)), jnp.zeros((), weight.dtype), widths)
