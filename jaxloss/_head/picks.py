"""Losses that read several given classes of each token, as the outcomes of `_math.outcomes`.

The picked logits are read from a tile of float32 logits, and then left out of its sum. So no vector
of the weight is gathered, and the work beyond cross entropy's does not grow with their number.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.planner import Purpose
from jaxloss._head.call import Shard
from jaxloss._head.reader import Reading
from jaxloss._head.whole_rows import WholeRows
from jaxloss._jax.faults import reported
from jaxloss._math import outcomes, scaled_exp, stats
from jaxloss._math.divergences import divergence_terms
from jaxloss._math.head import Gradient
from jaxloss._math.numerics import poison
from jaxloss._math.slots import REPEATED, read_slots
from jaxloss._math.stages import merge_shards, scale_of, weighted, with_shares
from jaxloss._math.stats import Block, RowStats, Sums, keep
from jaxloss._math.tile import Tile
from jaxloss._sharding.axes import Arrays
from jaxloss.typing import Divergence, Tail


def log_probs_at(shard: Shard) -> tuple[Array, None]:
    rows = shard.tile.rows
    # An invalid token must read some class, or its gradient would be 0 and not NaN.
    slots = read_slots(
        keep(~rows.invalid, rows.slots[0]), rows.row_mask, shard.tile.options.classes
    )
    shard = shard.with_tile(shard.tile.with_rows(slots=(slots.distinct,)))
    logits, filled = _outcomes(shard.tile, *shard.read(_Picks(shard.backend))[:2])
    log_p = keep(filled, outcomes.log_softmax(logits)[:, :-1])
    log_p = jnp.take_along_axis(log_p, slots.first, 1, mode="clip")
    return poison(log_p, slots.out_of_range | rows.invalid), None


@dataclasses.dataclass(frozen=True)
class TopKDistillation:
    """The divergence from a teacher that is known at the ids."""

    divergence: Divergence
    tail: Tail

    def __call__(self, shard: Shard) -> tuple[Arrays, Arrays]:
        rows = shard.tile.rows
        (ids, teacher), dtype = rows.slots, shard.tile.head.dtype
        slots = read_slots(ids, rows.row_mask, shard.tile.options.classes)
        bad = slots.out_of_range | reported(slots.repeated, REPEATED)
        invalid = rows.invalid | bad.any(1, keepdims=True)
        teacher = lax.stop_gradient(teacher)
        if self.tail == "bucket":
            known = keep(slots.distinct >= 0, teacher.astype(dtype), -jnp.inf)
            invalid |= reported(
                outcomes.missing_mass(known) < -outcomes.MOST_EXCESS, outcomes.EXCESS
            )
        shard = shard.with_tile(
            shard.tile.with_rows(slots=(slots.distinct, teacher), invalid=invalid)
        )
        loss, _ = shard.losses(_Picks(shard.backend), self._conclude)
        return shard.reduced(with_shares(loss, None, rows))

    def _conclude(self, tile: Tile, parts: tuple[Array, Array], shift: Array) -> tuple[Array, None]:
        (logits, filled), rows, options = _outcomes(tile, parts, shift), tile.rows, tile.options
        stored = rows.slots[1]
        teacher = keep(rows.row_mask, keep(filled, stored.astype(logits.dtype), -jnp.inf))
        complete = filled.sum(1, keepdims=True) == options.classes
        log_p, log_q = outcomes.with_tails(
            teacher, logits, complete, self.tail, self.divergence, stored.dtype
        )
        total = divergence_terms(self.divergence, options.shares, log_p, log_q).sum(
            1, keepdims=True
        )
        return weighted(poison(total, rows.invalid), rows), None


def _outcomes(tile: Tile, parts: tuple[Array, Array], shift: Array) -> tuple[Array, Array]:
    """The logits of each token's outcomes, and which of its slots are filled."""
    (picked, total), options, row_mask = parts, tile.row_options, tile.rows.row_mask
    others = merge_shards(RowStats(Sums(total), lax.stop_gradient(shift)), options)
    picked = lax.psum(picked, options.vocab_axes) if options.vocab_axes else picked
    filled, scale = row_mask & (tile.rows.slots[0] >= 0), scale_of(options, shift.dtype)
    logits = outcomes.outcome_logits(picked, filled, others, scale, options.form)
    return keep(row_mask, logits), filled


@dataclasses.dataclass(frozen=True)
class _Picks(WholeRows):
    """The parts are the logits at a token's distinct ids, and `sum_exp_others` over the rest.

    The shift is fixed. The gradient is that of `scaled_exp`, with several targets in a row.
    """

    def serves(self, purpose: Purpose, need: Tile) -> bool:
        return purpose != "projected" and super().serves(purpose, need)

    def define(self, tile: Tile, logits: Array, fixed: Array | None = None) -> Reading:
        picked, others = _split(tile, logits)
        row = stats.definition(others, None if fixed is None else RowStats(Sums(), fixed))
        return Reading((picked, row.sums.sum_exp_others), row.shift)

    def examine(self, tile: Tile, fixed: Array | None = None) -> Reading:
        picked, others = _split(tile, self.backend.logits(tile, measured=False)[0])
        matmuls = tile.head.matmuls
        wide = matmuls.dtype != jnp.bfloat16
        row, matrix = scaled_exp.exponentials(others, self.backend.row_sums, wide=wide, shift=fixed)
        return Reading((picked, row.sums.sum_exp_others), row.shift, matmuls.rounded(matrix))

    def logits_gradient(
        self, tile: Tile, reading: Reading, d_parts: tuple[Array, Array]
    ) -> Gradient:
        (d_picked, d_total), sums = d_parts, Sums(reading.parts[1])
        matrix, factor, _ = super().logits_gradient(tile, reading, d_total)
        assert factor is not None
        unfinished = Gradient(matrix, keep(tile.rows.row_mask, factor))
        return scaled_exp.with_entries(
            tile.block(tile.head), unfinished, sums, _columns(tile), d_picked
        )


def _columns(tile: Tile) -> Array:
    return tile.rows.slots[0] - tile.columns.first


def _split(tile: Tile, logits: Array) -> tuple[Array, Block]:
    """The picked logits, which are 0 where the tile lacks them, and its block with -inf there."""
    block, at = tile.block(logits), _columns(tile)
    picked = keep(stats.holds(block, at), jnp.take_along_axis(block.values, at, 1, mode="clip"))
    return picked, block.replace(values=stats.put(block, block.values, at, -jnp.inf))
