"""The divergence between a teacher's head and a student's, computed one tile at a time."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._drivers.head.run import Shard, open_tile
from jaxloss._drivers.head.tile import Tile, Work
from jaxloss._drivers.rule import by_autodiff
from jaxloss._drivers.stages import make_block, merge_rows, to_rows, weighted
from jaxloss._math.divergences import DIVERGENCES
from jaxloss._math.numerics import poison
from jaxloss._math.options import Plan
from jaxloss._math.reduction import reduce_rows
from jaxloss._math.stats import exponent, keep
from jaxloss._sharding.axes import Axes


@dataclasses.dataclass(frozen=True)
class _Divergence(Work):
    name: str
    plan: Plan

    @property
    def axes(self) -> Axes:
        return self.plan.vocab_axes

    def __call__(self, tile: Tile) -> tuple[Array, None]:
        _, targets, columns, scalars = open_tile(tile)
        axes = self.axes

        def log_softmax(logits: Array) -> Array:
            block = make_block(logits, targets._replace(label=None), columns, scalars, self.plan)
            _, frame, sums = by_autodiff(block)
            if axes:
                frame, sums = merge_rows(frame, sums, columns.first, scalars, self.plan)
            assert sums.sum_exp_others is not None
            power = exponent(keep(tile.class_mask, logits - frame.shift), block.scale)
            return power - jnp.log(keep(targets.row_mask, sums.sum_exp_others, 1))

        student, teacher = tile.logits
        terms = DIVERGENCES[self.name](
            log_softmax(teacher.astype(student.dtype)), log_softmax(student)
        )
        total = keep(tile.class_mask, terms).sum(1, keepdims=True)
        total = lax.psum(total, axes) if axes else total
        return weighted(poison(total, targets.invalid), targets), None


@dataclasses.dataclass(frozen=True)
class Distillation:
    divergence: str

    def __call__(self, shard: Shard) -> tuple[Any, Any]:
        plan, targets = shard.plan, shard.targets
        loss, _ = shard.run(_Divergence(self.divergence, plan), whole_rows=True)
        rows = to_rows(loss, None, targets)
        loss, _ = reduce_rows(rows, plan.reduction, shard.scalars.normalizer, plan.batch_axes)
        return (loss, None) if plan.reduction == "none" else (None, loss)
