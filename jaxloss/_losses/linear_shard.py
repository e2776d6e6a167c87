"""Cross entropy on one shard of the fused head: the dense stages, applied to tiles."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core import block as blocks
from jaxloss._core.block import Frame, Peak, Sums, keep
from jaxloss._core.factored import exponentials, factor_gradient
from jaxloss._core.merge import merge
from jaxloss._core.mesh import Axes
from jaxloss._core.metrics import Metrics
from jaxloss._core.numerics import differentiated_as, poison
from jaxloss._core.objective import Objective, entropy
from jaxloss._core.reduction import Rows, reduce_rows
from jaxloss._core.statistics import attach, by_autodiff, summarise_tile
from jaxloss._losses.head import Shard, open_tile
from jaxloss._losses.request import Plan
from jaxloss._losses.stages import finish, make_block, scale_of, weigh, weighted
from jaxloss._schedules.tile import Extras, Pulled, Tile, Work, differentiate


@dataclasses.dataclass(frozen=True)
class _Statistics(Work):
    """The sums of a tile. The rest of the loss lies outside the loop, and takes any cotangent."""

    plan: Plan

    def __call__(self, tile: Tile) -> tuple[Sums, Frame]:
        logits, targets, columns, scalars = open_tile(tile)
        block = make_block(logits, targets, columns, scalars, self.plan)
        if self.plan.implementation == "autodiff":
            _, frame, sums = by_autodiff(block)
        else:
            frame, sums = summarise_tile(block, tile.notes)
        peak = frame.peak and Peak(frame.peak.value, frame.peak.column + columns.first)
        return sums, frame._replace(peak=peak)


@dataclasses.dataclass(frozen=True)
class _Loss(Work):
    """The weighted loss of whole rows, with their terms of the metrics as notes."""

    plan: Plan
    factored: bool

    @property
    def axes(self) -> Axes:
        return self.plan.vocab_axes

    def __call__(self, tile: Tile) -> tuple[Array, Any]:
        return self._from_sums(tile, *summarise_tile(make_block(*open_tile(tile), self.plan)))

    def _from_sums(self, tile: Tile, frame: Frame, sums: Sums) -> tuple[Array, Any]:
        logits, targets, columns, scalars = open_tile(tile)
        if self.axes:
            scale = scale_of(scalars, self.plan, logits.dtype)
            frame, sums = merge(frame, sums, scale, columns.first, self.axes)
        row = finish(frame, sums, targets, scalars, self.plan)
        rows = weigh(row, frame, targets, columns.class_weights is not None)
        return rows.loss, (rows.nll, rows.correct)

    def pull(self, tile: Tile, wanted: Extras, cotangent: Any) -> Pulled:
        if not self.factored:
            return super().pull(tile, wanted, cotangent)

        def unfactored(tile: Tile) -> Pulled:
            pulled = Work.pull(self, tile, wanted, cotangent)
            gradient = pulled.of_logits.astype(jnp.bfloat16)
            return pulled._replace(
                of_logits=gradient, by_row=jnp.ones_like(pulled.of_logits[:, :1])
            )

        # A factor of 0 would hide the tangent of its row's pivot.
        pull = differentiated_as(
            lambda tile: self._pull_factored(tile, wanted, cotangent), unfactored
        )
        return pull(tile)

    def _pull_factored(self, tile: Tile, wanted: Extras, cotangent: Any) -> Pulled:
        block = make_block(*open_tile(tile), self.plan)
        frame, sums, unfinished = exponentials(block)

        def call(probe: Sums, tile: Tile) -> tuple[Array, Any]:
            attached = attach(make_block(*open_tile(tile), self.plan), frame, sums)
            return self._from_sums(tile, frame, jax.tree.map(jnp.add, attached, probe))

        probe = jax.tree.map(jnp.zeros_like, sums)
        outputs, notes, of_extras, of_sums = differentiate(call, probe, tile, wanted, cotangent)
        return Pulled(outputs, notes, of_extras, *factor_gradient(block, unfinished, of_sums))


def cross_entropy(shard: Shard) -> tuple[Array | None, tuple[Array | None, Metrics | None]]:
    plan, targets = shard.plan, shard.targets
    class_weights = shard.operands.extras.by_class.class_weights
    if shard.sums_as_it_goes:
        factored = shard.head.products[0].dtype == jnp.bfloat16
        factored = factored and shard.scalars.label_smoothing is None
        total, (nll, correct) = shard.run(_Loss(plan, factored), whole_rows=True)
        share = (
            jnp.ones_like(targets.kept, total.dtype)
            if class_weights is None
            else _label_weight(shard)
        )
        invalid = targets.invalid if plan.return_metrics else None
        rows = Rows(total, weighted(share, targets), *lax.stop_gradient((nll, correct)), invalid)
    else:
        frame, _, row = _recomputed(shard)
        rows = weigh(row, frame, targets, class_weights is not None)
    loss, metrics = reduce_rows(rows, plan.reduction, shard.scalars.normalizer, plan.batch_axes)
    return (loss, (None, metrics)) if plan.reduction == "none" else (None, (loss, metrics))


def log_probs(shard: Shard) -> tuple[tuple[Array, Array | None], None]:
    frame, sums, row = _recomputed(shard)
    targets, spread = shard.targets, None
    if shard.plan.return_entropy:
        scale = scale_of(shard.scalars, shard.plan, row.loss.dtype)
        spread = keep(targets.kept, poison(entropy(sums, row, scale), targets.kept & row.void))
    return (0 - weigh(row, frame, targets, by_class=False).loss, spread), None


def _recomputed(shard: Shard) -> tuple[Frame, Sums, Objective]:
    """The statistics and the objective of whole rows, from those of strips and shards."""
    plan, scalars = shard.plan, shard.scalars
    sums, frame = shard.run(_Statistics(plan), whole_rows=False)
    scale = scale_of(scalars, plan, frame.shift.dtype)
    frame, sums = merge(lax.stop_gradient(frame), sums, scale, 0, plan.vocab_axes, stacked=True)
    return frame, sums, finish(frame, sums, shard.targets, scalars, plan)


def _label_weight(shard: Shard) -> Array:
    number, _, class_weights = shard.operands.extras.by_class
    label, axes = shard.targets.label, shard.plan.vocab_axes
    assert label is not None
    at = label - number[0, 0]
    found = keep(blocks.look_up(number[0], at) == label, blocks.look_up(class_weights[0], at))
    return lax.psum(found, axes) if axes else found
