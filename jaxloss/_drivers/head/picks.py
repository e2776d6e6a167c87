"""Losses that read several given classes of each token, as the outcomes of `_math.outcomes`.

The picked logits are read from a tile of float32 logits, and then left out of its sum. So no vector
of the weight is gathered, and the work beyond cross entropy's does not grow with their number.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._backends import scaled_exp
from jaxloss._drivers.head.blocks import block_of, first_class, unlabelled
from jaxloss._drivers.head.run import Shard
from jaxloss._drivers.head.tile import (
    Extras,
    Shortcut,
    Stored,
    Tile,
    TileGradients,
    Use,
    Work,
    differentiate,
)
from jaxloss._drivers.rule import by_autodiff
from jaxloss._drivers.stages import merge_shards, scale_of, weighted
from jaxloss._jax.faults import reported
from jaxloss._math import outcomes, stats
from jaxloss._math.divergences import divergence_terms
from jaxloss._math.numerics import poison
from jaxloss._math.product import Gradient
from jaxloss._math.slots import REPEATED, read_slots
from jaxloss._math.stats import Block, RowStats, Sums, keep


@dataclasses.dataclass(frozen=True)
class _Picks(Work):
    """The log-probabilities at a token's ids, which are distinct."""

    def __call__(self, logits: tuple[Array, ...], tile: Tile) -> tuple[Array, None]:
        picked, others = _split(tile, block_of(tile, *logits))
        row = by_autodiff(others)[1]
        return self.from_parts(row.shift, (picked, row.sums.sum_exp_others), tile)

    def from_parts(self, shift: Array, parts: Any, tile: Tile) -> tuple[Array, None]:
        """`parts` are this shard's picked logits and its sum over the others."""
        (picked, total), options, row_mask = parts, tile.extras.options, tile.targets.row_mask
        others = RowStats(Sums(total), shift)
        if self.axes:
            picked, others = lax.psum(picked, self.axes), merge_shards(others, options)
        filled, scale = row_mask & (tile.extras.by_token.ids >= 0), scale_of(options, shift.dtype)
        logits = outcomes.outcome_logits(picked, filled, others, scale, options.form)
        return self.from_outcomes(keep(row_mask, logits), filled, tile), None

    def from_outcomes(self, logits: Array, filled: Array, tile: Tile) -> Array:
        return keep(filled, outcomes.log_softmax(logits)[:, :-1])


@dataclasses.dataclass(frozen=True)
class _Divergence(_Picks):
    """The weighted divergence from a teacher that is known at those ids."""

    name: str
    tail: str
    stored: np.dtype  # Of the teacher's log-probabilities, as the caller holds them.

    def from_outcomes(self, logits: Array, filled: Array, tile: Tile) -> Array:
        targets, options = tile.targets, tile.extras.shared
        teacher = keep(targets.row_mask, keep(filled, tile.extras.by_token.teacher, -jnp.inf))
        complete = filled.sum(1, keepdims=True) == options.classes
        log_p, log_q = outcomes.with_tails(
            teacher, logits, complete, self.tail, self.name, self.stored
        )
        total = divergence_terms(self.name, options.shares, log_p, log_q).sum(1, keepdims=True)
        return weighted(poison(total, targets.invalid), targets)


@dataclasses.dataclass(frozen=True)
class _Shortcut(Shortcut):
    """The method of `scaled_exp`, with several targets in a row."""

    def serves(self, use: Use, wanted: Extras) -> bool:
        return use != "projected" and not wanted.temperature

    def evaluate(self, tile: Tile) -> tuple[Any, Any]:
        return self.store(tile, tile.extras)[:2]

    def store(self, tile: Tile, wanted: Extras) -> tuple[Any, Any, Stored]:
        stored = self._measure(tile)
        return self.work.from_parts(stored.shift, _parts(stored), tile)[0], None, stored

    def vjp(self, tile: Tile, wanted: Extras) -> TileGradients:
        stored = self._measure(tile) if tile.stored.matrix is None else tile.stored
        from_parts = functools.partial(self.work.from_parts, stored.shift)
        grads = differentiate(from_parts, _parts(stored), tile, wanted)
        d_picked, factor = grads.d_logits
        factor = keep(
            tile.targets.row_mask, factor * (1 if stored.by_row is None else stored.by_row)
        )
        unfinished = Gradient(stored.matrix, factor)
        d_logits = scaled_exp.with_entries(
            block_of(tile), unfinished, stored.sums, _columns(tile), d_picked
        )
        return grads._replace(d_logits=d_logits).with_bias(tile, wanted)

    def _measure(self, tile: Tile) -> Stored:
        block, matmuls = block_of(tile), tile.products[0].matmuls
        logits = block.values.logits() if self.kernel is None else self.kernel.only_logits(block)
        picked, others = _split(tile, dataclasses.replace(block, values=logits))
        wide = matmuls.dtype != jnp.bfloat16
        row, matrix = scaled_exp.exponentials(others, wide=wide)
        matrix, by_row, _ = matmuls.rounded(matrix)
        sums = Sums(row.sums.sum_exp_others)
        return Stored(matrix, by_row=by_row, shift=row.shift, target_logit=picked, sums=sums)


def _parts(stored: Stored) -> tuple[Array, Any]:
    return stored.target_logit, stored.sums.sum_exp_others


def _columns(tile: Tile) -> Array:
    return tile.extras.by_token.ids - first_class(tile)


def _split(tile: Tile, block: Block) -> tuple[Array, Block]:
    """The picked logits, which are 0 where the block lacks them, and the block with -inf there."""
    at = _columns(tile)
    picked = keep(stats.holds(block, at), jnp.take_along_axis(block.values, at, 1, mode="clip"))
    values = stats.put(block, block.values, at, -jnp.inf)
    return picked, unlabelled(dataclasses.replace(block, values=values))


def log_probs_at(shard: Shard) -> tuple[Array, None]:
    # An invalid token must read some class, or its gradient would be 0 and not NaN.
    ids = keep(~shard.targets.invalid, shard.operands.extras.by_token.ids)
    slots = read_slots(ids, shard.targets.row_mask, shard.options.classes)
    work = _Picks(shard.options.vocab_axes)
    log_p, _ = shard.with_by_token(ids=slots.distinct).run(_Shortcut(work, shard.kernel))
    log_p = jnp.take_along_axis(log_p, slots.first, 1, mode="clip")
    return poison(log_p, slots.out_of_range | shard.targets.invalid), None


@dataclasses.dataclass(frozen=True)
class TopKDistillation:
    divergence: str
    tail: str
    stored: np.dtype

    def __call__(self, shard: Shard) -> tuple[Any, Any]:
        targets, by_token = shard.targets, shard.operands.extras.by_token
        slots = read_slots(by_token.ids, targets.row_mask, shard.options.classes)
        bad = slots.out_of_range | reported(slots.repeated, REPEATED)
        invalid = targets.invalid | bad.any(1, keepdims=True)
        if self.tail == "bucket":
            teacher = keep(slots.distinct >= 0, by_token.teacher, -jnp.inf)
            excess = outcomes.missing_mass(teacher) < -outcomes.MOST_EXCESS
            invalid |= reported(excess, outcomes.EXCESS)
        shard = shard.with_by_token(ids=slots.distinct, targets=targets._replace(invalid=invalid))
        work = _Divergence(shard.options.vocab_axes, self.divergence, self.tail, self.stored)
        return shard.reduced(shard.run(_Shortcut(work, shard.kernel))[0])
