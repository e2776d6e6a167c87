"""Each token's most likely classes, on one shard of the fused head. Nothing is differentiated."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._head.call import Shard
from jaxloss._head.reader import Reading
from jaxloss._head.statistics import Statistics
from jaxloss._head.whole_rows import WholeRows
from jaxloss._math import selection, stats
from jaxloss._math.numerics import poison
from jaxloss._math.outcomes import scaled_distance
from jaxloss._math.stages import merge_shards, scale_of
from jaxloss._math.stats import RowStats, Sums, keep, score
from jaxloss._math.tile import Tile
from jaxloss._math.token_stats import checked_ids
from jaxloss._sharding.axes import Axes, side_by_side


@dataclasses.dataclass(frozen=True)
class TopK:
    k: int

    def __call__(self, shard: Shard) -> tuple[tuple[Array, Array], None]:
        tile, rows = shard.tile, shard.tile.rows
        if self.k == 1:  # The accuracy's argmax needs no logits in memory. Its score is the shift.
            sums, fixed, _ = shard.read(Statistics(shard.backend))
            row = merge_shards(fixed.with_sums(sums), tile.row_options)
            total = row.sums.sum_exp_others
            assert row.argmax is not None and total is not None
            log_p, ids = poison(0 - jnp.log(total), total == 0), row.argmax.column
        else:
            log_p, ids = shard.read(_Largest(shard.backend, self.k, tile.head.classes)).fixed
        undefined = rows.invalid | jnp.isnan(log_p).any(1, keepdims=True)
        ids = checked_ids(ids, rows.row_mask, undefined)
        return (keep(rows.row_mask, poison(log_p, undefined)), ids), None


@dataclasses.dataclass(frozen=True)
class _Largest(WholeRows):
    """It has no parts. What it fixes is the `k` largest log-probabilities, and their classes."""

    k: int
    width: int  # The device's columns. A tile may have more, which must not be chosen.

    def axes(self, tile: Tile) -> Axes:
        return tile.options.vocab_axes

    def define(self, tile: Tile, logits: Array, fixed: None = None) -> Reading:
        return self._select(tile, logits, stats.definition(tile.block(logits)))

    def examine(self, tile: Tile, fixed: None = None) -> Reading:
        logits, row = self.backend.logits(tile, measured=True)
        assert row is not None
        return self._select(tile, logits, row)

    def _select(self, tile: Tile, logits: Array, row: RowStats) -> Reading:
        options, logits = tile.row_options, keep(tile.columns.class_mask, logits, -jnp.inf)
        row = merge_shards(RowStats(Sums(row.sums.sum_exp_others), row.shift), options)
        logits, ids = selection.top_k(logits, min(self.k, self.width))
        ids += tile.columns.first
        if options.vocab_axes:
            candidates, ids = side_by_side((logits, ids), options.vocab_axes)
            logits, at = selection.top_k(candidates, self.k)
            ids = jnp.take_along_axis(ids, at, 1, mode="clip")
        assert row.sums.sum_exp_others is not None
        scale = scale_of(options, logits.dtype)
        distance = scaled_distance(score(logits, options.form), row.shift, scale, options.form)
        # A rounded `tanh` is not quite monotonic.
        return Reading(None, (lax.cummin(distance, 1) - jnp.log(row.sums.sum_exp_others), ids))
