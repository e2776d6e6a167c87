"""A call of the fused head, from its checked arguments to a `Shard` on each device."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType

from jaxloss._backends import choice
from jaxloss._backends.base import HeadBackend
from jaxloss._backends.planner import Footprint, Purpose, Sizes
from jaxloss._backends.report import reporting_jit
from jaxloss._head import schedules
from jaxloss._head.exchange import Rounds
from jaxloss._head.placement import Placement, unshared
from jaxloss._head.reader import ByDefinition, Conclude, Reader, Reading
from jaxloss._head.shards import Ungathered, on_shards
from jaxloss._jax.mapped import mapped_alike, refusing_spmd_names, vmap_axis_sizes
from jaxloss._jax.target import warning_if_split
from jaxloss._math.head import Head
from jaxloss._math.metrics import Metrics
from jaxloss._math.options import Inputs
from jaxloss._math.reduction import RowLosses, reduce_rows
from jaxloss._math.rows import for_each_row
from jaxloss._math.slots import EMPTY
from jaxloss._math.stages import canonicalise, describe_columns
from jaxloss._math.stats import keep
from jaxloss._math.tile import Tile
from jaxloss._sharding.axes import Arrays, Axes, is_summed
from jaxloss._sharding.layout import axes_of, count_shards, explicit_spec, mesh_of, on_mesh, place
from jaxloss.typing import Schedule

_NO_MESH = unshared("its inputs show no mesh", "pass mesh= or use jax.set_mesh")


@dataclasses.dataclass(frozen=True)
class Settings:
    """How the head is to run. None of this changes what it computes."""

    chunk_size: int | None
    memory_budget: int | None
    schedule: Schedule | None
    placement: Placement | None
    reduce_dtype: np.dtype | None
    is_lean: bool = False  # No other schedule applies, though the budget does.
    footprint: Footprint = Footprint()  # noqa: RUF009


@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's part of a call, with its tokens in one dimension, and how that is to run."""

    tile: Tile
    sizes: Sizes
    backend: HeadBackend
    schedule: Schedule | None  # None forms all the logits at once.
    ungathered: Ungathered | None

    def read(self, reader: Reader) -> Reading:
        """The reading of each token, which can take any cotangent."""
        if self.schedule is None:
            return schedules.at_once(reader, self.tile)
        purposes: tuple[Purpose, ...] = ("stored",) if self.schedule == "stored" else ()
        if self.sizes.schedule in (None, "stored"):
            purposes = ("projected", *purposes)
        return schedules.read_rows(
            self._passes(reader, reader.axes(self.tile)), purposes, self.tile
        )

    def losses(self, reader: Reader, conclude: Conclude) -> tuple[Array, Arrays]:
        """The tokens' losses, which "fast" has already summed, and their aux."""
        if self.schedule != "fast":
            return conclude(self.tile, *self.read(reader)[:2])
        hidden, rounds = self.ungathered or (self.tile.head.hidden, None)
        passes = self._passes(reader, self.tile.options.vocab_axes, rounds)
        return schedules.fast(passes, conclude, self.tile.with_head(hidden=hidden))

    def reduced(
        self, losses: RowLosses
    ) -> tuple[Array | None, tuple[Array | None, Metrics | None]]:
        """The loss, among the results for each token or among the totals, and any metrics."""
        options = self.tile.options
        loss, metrics = reduce_rows(
            losses, options.reduction, options.normalizer, options.batch_axes
        )
        if options.reduction == "none":
            return loss.squeeze(1), (None, metrics)
        return None, (loss, metrics)

    def with_tile(self, tile: Tile) -> "Shard":
        return dataclasses.replace(self, tile=tile)

    def _passes(self, reader: Reader, axes: Axes, rounds: Rounds | None = None) -> schedules.Passes:
        definition = ByDefinition(choice.differentiable_backend(self.tile), reader)
        sizes = self.sizes._replace(tokens=rounds.tokens) if rounds else self.sizes
        return schedules.Passes(reader, definition, sizes, axes, vmap_axis_sizes(axes), rounds)


# It returns results for each token, as `[tokens, ...]`, and totals.
OnShard: TypeAlias = Callable[[Shard], tuple[Arrays, Arrays]]


@reporting_jit("on_shard", "settings")
def run_head(
    on_shard: OnShard, head: Head, inputs: Inputs, settings: Settings, teacher: Head | None = None
) -> tuple[Arrays, Arrays]:
    """Runs `on_shard` on each device. The results for each token get the batch shape back."""
    return run_in_place(on_shard, head, inputs, settings, teacher)


def run_in_place(
    on_shard: OnShard, head: Head, inputs: Inputs, settings: Settings, teacher: Head | None = None
) -> tuple[Arrays, Arrays]:
    """`run_head` without its `jit`, for an `on_shard` that closes over traced values."""
    placement, weight_dtype = settings.placement, head.weight.dtype

    def on_device(
        tile: Tile, is_widened: bool, ungathered: Ungathered | None
    ) -> tuple[Arrays, Arrays]:
        weight, matmuls = tile.head.weight, tile.head.matmuls
        sizes = Sizes(
            tile.head.shape[0],
            tile.head.hidden.shape[1],
            tile.head.classes,
            tuple(x.matmuls for x in tile.heads),
            tile.head.adapter is not None,
            weight_dtype,
            is_widened,
            is_cast=weight.dtype != matmuls.dtype and not is_widened,
            is_alone=tile.options.reduction != "none"
            and not is_summed(weight, tile)
            and weight.dtype == weight_dtype,
            is_full=inputs.labels is None and inputs.mask is None and not inputs.slots,
            form=tile.options.form,
            footprint=settings.footprint,
            chunk=settings.chunk_size,
            schedule=settings.schedule,
            budget=settings.memory_budget,
            has_rounds=ungathered is not None,
        )
        return choice.with_head_backend(
            lambda backend, schedule: on_shard(Shard(tile, sizes, backend, schedule, ungathered)),
            tile,
            sizes,
            settings.is_lean,
        )

    # "lean" rounds each strip of the weight's gradient, so that it never holds all of it unrounded.
    widens = (
        not settings.is_lean and settings.schedule != "lean"
    ) or weight_dtype != head.matmuls.dtype
    widens |= settings.reduce_dtype is not None or bool(
        placement and any(placement.gather_weight_over)
    )
    tile = _whole_tile(head, teacher, inputs, placement)
    return on_shards(on_device, tile, placement, settings.reduce_dtype, widens, settings.chunk_size)


def _whole_tile(
    head: Head, teacher: Head | None, inputs: Inputs, placement: Placement | None
) -> Tile:
    """All the arguments in their canonical form, with the tokens still in the batch shape."""
    mesh = mesh_of((head, teacher, inputs)) if placement is None else placement.mesh
    width, dtype = head.classes, head.dtype

    def canonical(head: Head) -> Head:
        hidden = place(head.hidden, explicit_spec(head.hidden), mesh)
        bias = None if head.bias is None else _to_width(head.bias.astype(dtype)[None], 1, width)
        weight = _to_width(head.weight, head.matmuls.class_axis, width)
        matmuls = dataclasses.replace(head.matmuls, compute_dtype=dtype)
        return head.replace(hidden=hidden, weight=weight, bias=bias, matmuls=matmuls)

    with on_mesh(mesh):
        head, teacher = canonical(head), teacher and canonical(lax.stop_gradient(teacher))
        inputs, present = inputs._replace(values=head.hidden), None
        if inputs.slots:  # A token whose slots are all empty is ignored.
            present = for_each_row(
                (inputs.slots[0] != EMPTY).any(-1), head.hidden, head.hidden.ndim - 1
            )
        rows, class_weights, options = canonicalise(inputs, dtype, width, present)
        row_mask = rows.row_mask
        if jax.sharding.get_abstract_mesh().empty:
            row_mask = warning_if_split(row_mask, _NO_MESH)
        elif axes_of(mesh, AxisType.Explicit):
            # JAX cannot stack or index an array that the examples of a `vmap` share together with
            # one whose examples are split. All results depend on the mask, so this maps them all.
            row_mask = mapped_alike(
                row_mask, jax.tree.map(lax.stop_gradient, (head, teacher, rows))
            )
        if placement is not None:
            row_mask = refusing_spmd_names(row_mask, placement.taken)
        columns = describe_columns(
            lax.broadcasted_iota(jnp.int32, (1, width), 1), 1, class_weights, options
        )
        if (
            columns.class_mask is None
            and placement
            and width % count_shards(mesh, placement.classes)
        ):
            columns = columns._replace(class_mask=jnp.ones((1, width), bool))
        if head.adapter is not None:
            a, b = map(head.matmuls.as_operand, head.adapter)
            head = head.replace(adapter=(a, keep(columns.class_mask, b)))
    options = options.replace(form=dataclasses.replace(options.form, axis=1))
    return Tile(head, rows._replace(row_mask=row_mask), columns, options, teacher)


def _to_width(x: Array, axis: int, width: int) -> Array:
    """A teacher's weight or bias, with as much padding as the student's."""
    if x.shape[axis] == width:
        return x
    widths = [(0, width - size if i == axis else 0, 0) for i, size in enumerate(x.shape)]
    return lax.pad(place(x, (), mesh_of(x)), jnp.zeros((), x.dtype), widths)
