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
from jaxloss._drivers.head.placement import Placement, on_shards
from jaxloss._drivers.head.tile import Extras, Operands, Tile, Work
from jaxloss._drivers.head.tiling import choose_tiling, for_kernel
from jaxloss._drivers.stages import Columns, canonicalise, describe_columns
from jaxloss._math.options import Inputs, Options
from jaxloss._math.product import Matmuls
from jaxloss._math.targets import Targets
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
    head: HeadPlan
    choice: HeadChoice
    kernel: HeadKernel | None = None  # None in the branch for platforms other than CUDA.

    @property
    def targets(self) -> Targets:
        return self.operands.extras.by_token

    @property
    def options(self) -> Options:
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
        choice = choose_for_head(
            operands.hidden, classes, matmul_type, options, head.lean, head.kernel_cannot
        )
        shard = Shard(operands, class_mask, head, choice)
        if not choice.kernel:
            return on_shard(shard)
        kernel = HeadKernel(options.implementation, axes[0], sharded=bool(options.vocab_axes))
        on_kernel = functools.partial(on_shard, dataclasses.replace(shard, kernel=kernel))
        return on_cuda(options.implementation, on_kernel, functools.partial(on_shard, shard))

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
