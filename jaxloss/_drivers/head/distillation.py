"""The divergence between a teacher's head and a student's, computed one tile at a time."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._drivers.head.run import Shard, open_tile
from jaxloss._drivers.head.tile import Tile, Work
from jaxloss._drivers.rule import by_autodiff
from jaxloss._drivers.stages import make_block, merge_shards, to_rows, weighted
from jaxloss._math.divergences import DIVERGENCES
from jaxloss._math.numerics import poison
from jaxloss._math.reduction import reduce_rows
from jaxloss._math.stats import exponent, keep


@dataclasses.dataclass(frozen=True)
class _Divergence(Work):
    name: str

    def __call__(self, logits: tuple[Array, ...], tile: Tile) -> tuple[Array, None]:
        (targets, columns, options), axes = open_tile(tile), self.axes

        def log_softmax(logits: Array) -> Array:
            block = make_block(logits, targets._replace(label=None), columns, options)
            _, row = by_autodiff(block)
            row = merge_shards(row, options) if axes else row
            assert row.sums.sum_exp_others is not None
            power = exponent(keep(tile.class_mask, logits - row.shift), block.scale)
            return power - jnp.log(keep(targets.row_mask, row.sums.sum_exp_others, 1))

        student, teacher = logits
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
        options, targets = shard.options, shard.targets
        loss, _ = shard.run(_Divergence(options.vocab_axes, self.divergence), whole_rows=True)
        rows = to_rows(loss, None, targets)
        loss, _ = reduce_rows(rows, options.reduction, options.normalizer, options.batch_axes)
        return (loss, None) if options.reduction == "none" else (None, loss)
