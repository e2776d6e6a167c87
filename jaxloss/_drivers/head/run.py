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
from jaxloss._drivers.head.loops import Masks
from jaxloss._drivers.head.matmuls import Matmuls
from jaxloss._drivers.head.placement import Placement, on_shards
from jaxloss._drivers.head.tile import Extras, Operands, Tile, Work
from jaxloss._drivers.head.tiling import choose_tiling, for_kernel
from jaxloss._drivers.stages import Columns, canonicalise, describe_columns
from jaxloss._math.options import Inputs, Plan, Scalars
from jaxloss._math.targets import Targets
from jaxloss._sharding.layout import count_shards, mesh_of, on_mesh, place, shown_layout


class Arrays(NamedTuple):
    """The student's hidden states and weight, and then any teacher's."""

    hidden: tuple[Any, ...]
    weight: tuple[Any, ...]
    bias: Any


@dataclasses.dataclass(frozen=True)
class HeadPlan:
    """The head's static options, beyond those in `Plan`."""

    matmuls: tuple[Matmuls, ...]
    chunk_size: int | None
    lean: bool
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
    plan: Plan
    head: HeadPlan
    choice: HeadChoice
    kernel: HeadKernel | None = None  # None in the branch for platforms other than CUDA.

    @property
    def targets(self) -> Targets:
        return self.operands.extras.by_token

    @property
    def scalars(self) -> Scalars:
        return self.operands.extras.shared

    @property
    def shape(self) -> tuple[int, int, int]:
        """Tokens, features and classes."""
        tokens, features = self.operands.hidden[0].shape
        return tokens, features, self.operands.weight[0].shape[self.head.matmuls[0].class_axis]

    def run(self, work: Work, *, whole_rows: bool) -> tuple[Any, Any]:
        """Returns the outputs and aux of `work`. The "fast" schedule sums the outputs."""
        masks, matmuls = Masks(self.targets.row_mask, self.class_mask), self.head.matmuls
        if self.choice.schedule == "unfused":
            return schedules.at_once(work, matmuls, self.operands, masks)
        chunk = self.head.chunk_size
        tiling = choose_tiling(self.shape, matmuls, chunk, whole_rows)
        if self.kernel:
            scaled = whole_rows and self.choice.scaled_exp
            copied = self.kernel.copies(self.operands.weight[0])
            tiling = for_kernel(tiling, self.shape, chunk, scaled=scaled, copied=copied)
        schedule = schedules.fast if self.choice.schedule == "fast" else schedules.lean
        return schedule(work, tiling, self.operands, masks)


def open_tile(tile: Tile) -> tuple[Array, Targets, Columns, Scalars]:
    """The arguments of `make_block` for the first logits of a tile."""
    targets, (number, bias, class_weights), scalars = tile.extras
    logits = tile.logits[0] if bias is None else tile.logits[0] + bias
    return logits, targets, Columns(number[0, 0], tile.class_mask, class_weights), scalars


@reporting_jit("on_shard", "plan", "head")
def run_head(
    on_shard: Callable[[Shard], tuple[Any, Any]],
    arrays: Arrays,
    inputs: Inputs,
    plan: Plan,
    head: HeadPlan,
) -> tuple[Any, Any]:
    """Runs `on_shard` on each device's `Shard`.

    It returns a pair: results for each token, which get the batch shape back here, and totals.
    """
    placement, axes = head.placement, tuple(matmul.class_axis for matmul in head.matmuls)
    mesh = mesh_of((arrays, inputs)) if placement is None else placement.mesh
    width, dtype = arrays.weight[0].shape[axes[0]], head.matmuls[0].compute_dtype

    def local(operands: Operands, vocab_axes: tuple[str, ...], batch_axes: tuple[str, ...]) -> Any:
        by_class, class_mask = operands.extras.by_class
        operands = operands._replace(extras=operands.extras._replace(by_class=by_class))
        here = dataclasses.replace(
            plan,
            axis=1,
            vocab_axes=plan.vocab_axes + vocab_axes,
            batch_axes=plan.batch_axes + batch_axes,
        )
        classes, matmul_type = operands.weight[0].shape[axes[0]], head.matmuls[0].dtype
        choice = choose_for_head(
            operands.hidden, classes, matmul_type, here, head.lean, head.kernel_cannot
        )
        shard = Shard(operands, class_mask, here, head, choice)
        if not choice.kernel:
            return on_shard(shard)
        kernel = HeadKernel(plan.implementation, axes[0], sharded=bool(here.vocab_axes))
        on_kernel = functools.partial(on_shard, dataclasses.replace(shard, kernel=kernel))
        return on_cuda(plan.implementation, on_kernel, functools.partial(on_shard, shard))

    with on_mesh(mesh):
        hidden = tuple(place(x, shown_layout(x), mesh) for x in arrays.hidden)
        # This stands in for the logits. Only its shape, layout and type are used.
        leader = hidden[0].astype(dtype)
        _, targets, class_weights, scalars = canonicalise(inputs._replace(values=leader), plan)
        column = lax.broadcasted_iota(jnp.int32, (1, width), 1)
        first, class_mask, class_weights = describe_columns(column, 1, class_weights, plan)
        if class_mask is None and placement and width % count_shards(mesh, placement.classes):
            class_mask = jnp.ones((1, width), bool)
        bias = None if arrays.bias is None else arrays.bias.astype(dtype)[None]
        by_class = ByClass(column + first, bias, class_weights), class_mask
        teachers = lax.stop_gradient((hidden[1:], arrays.weight[1:]))
        weights = (_to_width(x, at, width) for x, at in zip(teachers[1], axes[1:], strict=True))
        extras = Extras(targets, by_class, scalars)
        operands = Operands((hidden[0], *teachers[0]), (arrays.weight[0], *weights), extras)
    return on_shards(local, placement, operands, axes)


def _to_width(weight: Array, axis: int, width: int) -> Array:
    """A teacher's weight, with as much padding as the student's."""
    if weight.shape[axis] == width:
        return weight
    widths = [(0, width - size if i == axis else 0, 0) for i, size in enumerate(weight.shape)]
    return lax.pad(place(weight, (), mesh_of(weight)), jnp.zeros((), weight.dtype), widths)
