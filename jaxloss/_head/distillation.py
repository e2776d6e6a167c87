"""The divergence between a teacher's head and a student's."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.planner import Footprint, Purpose
from jaxloss._head.call import Shard
from jaxloss._head.reader import Reading
from jaxloss._head.whole_rows import WholeRows, sum_of_shares
from jaxloss._math import stats
from jaxloss._math.divergences import divergence_terms
from jaxloss._math.outcomes import scaled_distance
from jaxloss._math.stages import merge_shards, with_shares
from jaxloss._math.stats import Block, Form, RowStats, keep, score, through_score
from jaxloss._math.tile import Tile
from jaxloss._sharding.axes import Arrays, Axes
from jaxloss.typing import Divergence


@dataclasses.dataclass(frozen=True)
class Distillation:
    divergence: Divergence
    teacher: Form  # With its own soft-cap.

    @property
    def footprint(self) -> Footprint:
        return Footprint(shared={"kl": 3, "reverse_kl": 24, "js": 36}[self.divergence])

    def __call__(self, shard: Shard) -> tuple[Arrays, Arrays]:
        reader = _Terms(shard.backend, self.divergence, dataclasses.replace(self.teacher, axis=1))
        return shard.reduced(
            with_shares(shard.losses(reader, sum_of_shares)[0], None, shard.tile.rows)
        )


@dataclasses.dataclass(frozen=True)
class _Terms(WholeRows):
    """Its one part is the sum of the divergence's terms over a device's classes.

    Let `t` be the derivative of a class's term in `log q`. Through the softmax, the gradient in the
    student's scores is `(t - q * sum(t)) * scale`. It is rounded only after that subtraction,
    so it keeps its digits when the student is close to the teacher. It is that of the sum over all
    devices, whose parts all get the same cotangent.
    """

    divergence: Divergence
    teacher: Form

    def axes(self, tile: Tile) -> Axes:
        return tile.options.vocab_axes

    def serves(self, purpose: Purpose, need: Tile) -> bool:
        return super().serves(purpose, need) and not any(need.options.shares or ())

    def define(self, tile: Tile, logits: Array, fixed: None = None) -> Reading:
        teacher = self._of_teacher(tile)
        log_q, log_p = _defined(tile, logits), _defined(teacher, teacher.head.logits())
        terms = divergence_terms(self.divergence, tile.options.shares, log_p, log_q)
        return Reading(keep(tile.columns.class_mask, terms).sum(1, keepdims=True))

    def examine(self, tile: Tile, fixed: None = None) -> Reading:
        blocks, rows = [], []
        for each in (tile, self._of_teacher(tile)):
            logits, row = self.backend.logits(each, measured=True)
            assert row is not None
            blocks.append(each.block(logits))
            rows.append(merge_shards(row, each.row_options))
        divergence = functools.partial(divergence_terms, self.divergence, tile.options.shares)
        block, matmuls = blocks[0], tile.head.matmuls

        def afresh() -> tuple[Array, Array]:
            """`log p` and `log q`, with no operation in common with another call's.

            XLA writes an exponential to memory if two of its fusions share it. The barrier hides
            that the calls are equal, so each fusion computes its own from the logits.
            """
            nonlocal rows
            rows = lax.optimization_barrier(rows)
            log_q, log_p = map(_log_softmax, blocks, rows)
            return log_p, log_q

        def t(log_p: Array, log_q: Array) -> Array:
            terms = functools.partial(divergence, log_p)
            return jax.jvp(terms, (log_q,), (jnp.ones_like(log_q),))[1]

        def summed(terms: Array) -> Array:
            return self.backend.row_sums(keep(tile.columns.class_mask, terms), strided=True)

        total = summed(divergence(*afresh()))
        log_p, log_q = afresh()
        if self.divergence == "kl" and matmuls.dtype.itemsize == 2:
            # Here `t` is `q - p`, whose sum is only the rounding error of the two normalisers. A
            # half-precision gradient cannot show that, and leaving it out saves a pass.
            slope = jnp.exp(log_q) - jnp.exp(log_p)
        else:
            through = summed(t(*afresh()))
            through = lax.psum(through, axes) if (axes := self.axes(tile)) else through
            slope = t(log_p, log_q) - jnp.exp(log_q) * through
        slope = slope if block.scale is None else slope * block.scale
        slope = through_score(keep(block.row_mask, block.values), block.form, slope)
        return Reading(
            total, None, matmuls.rounded(keep(block.row_mask, keep(block.class_mask, slope)))
        )

    def _of_teacher(self, tile: Tile) -> Tile:
        assert tile.teacher is not None
        return Tile(tile.teacher, tile.rows, tile.columns, tile.options.replace(form=self.teacher))


def _defined(tile: Tile, logits: Array) -> Array:
    """The log-probabilities in plain JAX."""
    block = tile.block(logits)
    return _log_softmax(block, merge_shards(stats.definition(block), tile.row_options))


def _log_softmax(block: Block, row: RowStats) -> Array:
    assert row.sums.sum_exp_others is not None
    scores = score(keep(block.class_mask, keep(block.row_mask, block.values)), block.form)
    distance = keep(block.class_mask, scaled_distance(scores, row.shift, block.scale, block.form))
    return distance - jnp.log(keep(block.row_mask, row.sums.sum_exp_others, 1))
