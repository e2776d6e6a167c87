"""Runs a loss on each shard of the fused head."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.choice import HeadChoice, choose_for_head
from jaxloss._backends.hopper.common import on_cuda
from jaxloss._backends.hopper.head_call import HeadKernel
from jaxloss._backends.report import reporting_jit
from jaxloss._drivers.head import schedules
from jaxloss._drivers.head.placement import Placement, on_shards
from jaxloss._drivers.head.strips import Masks
from jaxloss._drivers.head.tile import Extras, Operands, Shortcut, Tile
from jaxloss._drivers.head.tiling import Sizes
from jaxloss._drivers.stages import Columns, canonicalise, describe_columns
from jaxloss._jax.mapped import vmap_axis_sizes
from jaxloss._math.options import Inputs, Options
from jaxloss._math.product import Matmuls
from jaxloss._math.targets import Targets
from jaxloss._sharding.axes import is_summed
from jaxloss._sharding.layout import count_shards, mesh_of, on_mesh, place, shown_layout


class Arrays(NamedTuple):
    """The student's hidden states and weight, and then any teacher's."""

    hidden: tuple[Any, ...]
    weight: tuple[Any, ...]
    bias: Any


@dataclasses.dataclass(frozen=True)
class HeadPlan:
    """The head's static options, beyond those in `Options`."""

    matmuls: tuple[Matmuls, ...]
    chunk_size: int | None
    schedule: str | None
    placement: Placement | None
    kernel_cannot: str | None  # Why the kernel cannot take these arguments, if so.


class ByClass(NamedTuple):
    number: Array  # Each column's class.
    bias: Array | None
    class_weights: Array | None


@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's part of the head, with its tokens in one dimension."""

    operands: Operands
    class_mask: Array | None
    head: HeadPlan
    choice: HeadChoice

    @property
    def targets(self) -> Targets:
        return self.operands.extras.by_token

    @property
    def options(self) -> Options:
        return self.operands.extras.shared

    @property
    def kernel(self) -> HeadKernel | None:
        if not self.choice.kernel:
            return None
        axis, sharded = self.head.matmuls[0].class_axis, bool(self.options.vocab_axes)
        return HeadKernel(self.options.implementation, axis, sharded)

    def sizes(self) -> Sizes:
        head, weight, kernel = self.head, self.operands.weight[0], self.kernel
        tokens, features = self.operands.hidden[0].shape
        return Sizes(
            tokens,
            features,
            weight.shape[head.matmuls[0].class_axis],
            matmuls=head.matmuls,
            weight_dtype=weight.dtype,
            summed=is_summed(weight, self.operands),
            chunk=head.chunk_size,
            kernel=kernel is not None,
            copied=kernel is not None and kernel.copies(weight, head.matmuls[0].dtype),
            scaled=self.choice.scaled_exp,
        )

    def run(self, shortcut: Shortcut) -> tuple[Any, Any]:
        """Returns the outputs and aux of its work. The "fast" schedule sums the outputs."""
        masks, schedule = Masks(self.targets.row_mask, self.class_mask), self.choice.schedule
        if schedule == "unfused":
            return schedules.at_once(shortcut.work, self.head.matmuls, self.operands, masks)
        tilings = self.sizes().tilings(schedule, default=self.head.schedule is None)
        projects = self.head.schedule in (None, "stored")
        sizes = vmap_axis_sizes(shortcut.axes)
        plan = schedules.Plan(shortcut, tilings, schedule == "stored", projects, sizes)
        run = schedules.fast if schedule == "fast" else schedules.by_token
        return run(plan, self.operands, masks)


def open_tile(tile: Tile) -> tuple[Targets, Columns, Options]:
    """The arguments that `make_block` takes after the logits."""
    targets, (number, _, class_weights), options = tile.extras
    return targets, Columns(number[0, 0], tile.class_mask, class_weights), options


@reporting_jit("on_shard", "head")
def run_head(
    on_shard: Callable[[Shard], tuple[Any, Any]],
    arrays: Arrays,
    inputs: Inputs,
    head: HeadPlan,
) -> tuple[Any, Any]:
    """Runs `on_shard` on each device's `Shard`.

    It returns a pair: results for each token, which get the batch shape back here, and totals.
    """
    placement, axes = head.placement, tuple(matmul.class_axis for matmul in head.matmuls)
    mesh = mesh_of((arrays, inputs)) if placement is None else placement.mesh
    width, dtype = arrays.weight[0].shape[axes[0]], head.matmuls[0].compute_dtype

    def local(operands: Operands, vocab_axes: tuple[str, ...], batch_axes: tuple[str, ...]) -> Any:
        targets, (by_class, class_mask), given = operands.extras
        options = given.replace(
            form=dataclasses.replace(given.form, axis=1),
            vocab_axes=given.vocab_axes + vocab_axes,
            batch_axes=given.batch_axes + batch_axes,
        )
        operands = operands._replace(extras=Extras(targets, by_class, options))
        classes, matmul_type = operands.weight[0].shape[axes[0]], head.matmuls[0].dtype
        shard = functools.partial(Shard, operands, class_mask, head)
        choice, elsewhere = choose_for_head(
            operands.hidden,
            classes,
            matmul_type,
            options,
            asked=head.schedule,
            cannot=head.kernel_cannot,
            held=lambda choice: shard(choice).sizes().held(),
        )
        if not choice.kernel:
            return on_shard(shard(choice))
        branches = (functools.partial(on_shard, shard(x)) for x in (choice, elsewhere))
        return on_cuda(options.implementation, *branches)

    with on_mesh(mesh):
        hidden = tuple(place(x, shown_layout(x), mesh) for x in arrays.hidden)
        targets, class_weights, options = canonicalise(inputs._replace(values=hidden[0]), dtype)
        column = lax.broadcasted_iota(jnp.int32, (1, width), 1)
        first, class_mask, class_weights = describe_columns(column, 1, class_weights, options)
        if class_mask is None and placement and width % count_shards(mesh, placement.classes):
            class_mask = jnp.ones((1, width), bool)
        bias = None if arrays.bias is None else arrays.bias.astype(dtype)[None]
        by_class = ByClass(column + first, bias, class_weights), class_mask
        teachers = lax.stop_gradient((hidden[1:], arrays.weight[1:]))
        weights = (_to_width(x, at, width) for x, at in zip(teachers[1], axes[1:], strict=True))
        extras = Extras(targets, by_class, options)
        operands = Operands((hidden[0], *teachers[0]), (arrays.weight[0], *weights), extras)
    return on_shards(local, placement, operands, axes)


def _to_width(weight: Array, axis: int, width: int) -> Array:
    """A teacher's weight, with as much padding as the student's."""
    if weight.shape[axis] == width:
        return weight
    widths = [(0, width - size if i == axis else 0, 0) for i, size in enumerate(weight.shape)]
    return lax.pad(place(weight, (), mesh_of(weight)), jnp.zeros((), weight.dtype), widths)
