"""The divergence between a teacher's head and a student's, computed one tile at a time."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.xla_gpu.slabs import row_sums
from jaxloss._drivers.head.blocks import block_of, measured, unlabelled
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
from jaxloss._drivers.stages import weighted
from jaxloss._math.divergences import divergence_terms
from jaxloss._math.merge import Devices, merge
from jaxloss._math.numerics import poison
from jaxloss._math.outcomes import scaled_distance
from jaxloss._math.product import Gradient
from jaxloss._math.stats import Block, Form, RowStats, keep, score, through_score


@dataclasses.dataclass(frozen=True)
class _Divergence(Work):
    name: str
    teacher: Form

    def __call__(self, logits: tuple[Array, ...], tile: Tile) -> tuple[Array, None]:
        blocks = self.blocks(tile, *logits)
        log_q, log_p = (_log_softmax(x, self.merged(x, by_autodiff(x)[1])) for x in blocks)
        terms = keep(tile.class_mask, self.terms(tile, log_p, log_q))
        return self.from_total(terms.sum(1, keepdims=True), tile)

    def blocks(self, tile: Tile, ours: Any = None, theirs: Any = None) -> tuple[Block, Block]:
        return unlabelled(block_of(tile, ours)), unlabelled(
            block_of(tile, theirs, teacher=self.teacher)
        )

    def terms(self, tile: Tile, log_p: Array, log_q: Array) -> Array:
        return divergence_terms(self.name, tile.extras.shared.shares, log_p, log_q)

    def merged(self, block: Block, row: RowStats) -> RowStats:
        if not self.axes:
            return row
        return merge(Devices(self.axes), [row], block.scale, block.form.steep)

    def from_total(self, total: Array, tile: Tile) -> tuple[Array, None]:
        """The weighted loss, from the sum of the terms on this shard."""
        targets = tile.targets
        total = lax.psum(total, self.axes) if self.axes else total
        return weighted(poison(total, targets.invalid), targets), None


@dataclasses.dataclass(frozen=True)
class _Shortcut(Shortcut):
    """Forms each row's gradient for a cotangent of 1, which the matmuls then scale.

    Let `t` be the derivative of a class's term in `log q`. Through the softmax, the gradient in the
    student's scores is `(t - q * sum(t)) * scale`. It is rounded only after that subtraction,
    so it keeps its digits when the student is close to the teacher.
    """

    def serves(self, use: Use, wanted: Extras) -> bool:
        return not (wanted.temperature or any(wanted.shared.shares or ()))

    def evaluate(self, tile: Tile) -> tuple[Any, Any]:
        return self.store(tile, tile.extras)[:2]

    def store(self, tile: Tile, wanted: Extras) -> tuple[Any, Any, Stored]:
        work, matmuls = self.work, tile.products[0].matmuls
        blocks = work.blocks(tile, *(() if self.kernel else tile.logits()))
        blocks, rows = zip(*(measured(x, self.kernel) for x in blocks), strict=True)
        rows = tuple(map(work.merged, blocks, rows))
        divergence, block = functools.partial(work.terms, tile), blocks[0]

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

        total = row_sums(keep(tile.class_mask, divergence(*afresh())), strided=True)
        log_p, log_q = afresh()
        if work.name == "kl" and matmuls.dtype.itemsize == 2:
            # Here `t` is `q - p`, whose sum is only the rounding error of the two normalisers. A
            # half-precision gradient cannot show that, and leaving it out saves a pass.
            slope = jnp.exp(log_q) - jnp.exp(log_p)
        else:
            through = row_sums(keep(tile.class_mask, t(*afresh())), strided=True)
            through = lax.psum(through, self.axes) if self.axes else through
            slope = t(log_p, log_q) - jnp.exp(log_q) * through
        slope = slope if block.scale is None else slope * block.scale
        slope = through_score(keep(block.row_mask, block.values), block.form, slope)
        matrix, by_row, _ = matmuls.rounded(keep(block.row_mask, keep(block.class_mask, slope)))
        return work.from_total(total, tile)[0], None, Stored(matrix, by_row=by_row, total=total)

    def vjp(self, tile: Tile, wanted: Extras) -> TileGradients:
        stored = self.store(tile, wanted)[2] if tile.stored.matrix is None else tile.stored
        grads = differentiate(self.work.from_total, stored.total, tile, wanted)
        by_row = grads.d_logits if stored.by_row is None else grads.d_logits * stored.by_row
        return grads._replace(d_logits=Gradient(stored.matrix, by_row)).with_bias(tile, wanted)

    def project(self, tile: Tile, wanted: Extras) -> tuple[Any, Any, Stored, Gradient]:
        outputs, aux, stored = self.store(tile, wanted)
        return outputs, aux, Stored(total=stored.total), Gradient(stored.matrix, stored.by_row)

    def from_projection(self, tile: Tile, wanted: Extras) -> tuple[Extras, Array]:
        grads = differentiate(self.work.from_total, tile.stored.total, tile, wanted)
        return grads.d_extras, grads.d_logits * tile.stored.projection


def _log_softmax(block: Block, row: RowStats) -> Array:
    assert row.sums.sum_exp_others is not None
    scores = score(keep(block.class_mask, keep(block.row_mask, block.values)), block.form)
    distance = keep(block.class_mask, scaled_distance(scores, row.shift, block.scale, block.form))
    return distance - jnp.log(keep(block.row_mask, row.sums.sum_exp_others, 1))


@dataclasses.dataclass(frozen=True)
class Distillation:
    divergence: str
    teacher: Form  # With its own soft-cap.

    def __call__(self, shard: Shard) -> tuple[Any, Any]:
        teacher = dataclasses.replace(self.teacher, axis=1)
        work = _Divergence(shard.options.vocab_axes, self.divergence, teacher)
        return shard.reduced(shard.run(_Shortcut(work, shard.kernel))[0])
