"""The divergence between a teacher's head and a student's, computed one tile at a time."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.xla_gpu.slabs import row_sums
from jaxloss._drivers.head.run import Shard, open_tile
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
from jaxloss._drivers.rule import by_autodiff, in_xla
from jaxloss._drivers.stages import make_block, merge_shards, to_rows, weighted
from jaxloss._math.divergences import DIVERGENCES
from jaxloss._math.numerics import poison
from jaxloss._math.product import Gradient
from jaxloss._math.reduction import reduce_rows
from jaxloss._math.stats import Block, RowStats, exponent, keep
from jaxloss._sharding.axes import vary_alike


@dataclasses.dataclass(frozen=True)
class _Divergence(Work):
    name: str

    def __call__(self, logits: tuple[Array, ...], tile: Tile) -> tuple[Array, None]:
        blocks = [_block(tile, x.astype(logits[0].dtype)) for x in logits]
        log_q, log_p = (_log_softmax(x, self.merged(tile, by_autodiff(x)[1])) for x in blocks)
        terms = keep(tile.class_mask, DIVERGENCES[self.name](log_p, log_q))
        return self.from_total(terms.sum(1, keepdims=True), tile)

    def merged(self, tile: Tile, row: RowStats) -> RowStats:
        return merge_shards(row, tile.extras.shared) if self.axes else row

    def from_total(self, total: Array, tile: Tile) -> tuple[Array, None]:
        """The weighted loss, from the sum of the terms on this shard."""
        targets = tile.extras.by_token
        total = lax.psum(total, self.axes) if self.axes else total
        return weighted(poison(total, targets.invalid), targets), None


@dataclasses.dataclass(frozen=True)
class _Shortcut(Shortcut):
    """Forms each row's gradient for a cotangent of 1, which the matmuls then scale.

    Let `t` be the derivative of a class's term in `log q`. Through the softmax, the gradient in the
    student's logits is `(t - q * sum(t)) / temperature`. It is rounded only after that subtraction,
    so it keeps its digits when the student is close to the teacher.
    """

    def serves(self, use: Use, wanted: Extras) -> bool:
        return not wanted.shared.temperature

    def evaluate(self, tile: Tile) -> tuple[Any, Any]:
        return self.store(tile, tile.extras)[:2]

    def store(self, tile: Tile, wanted: Extras) -> tuple[Any, Any, Stored]:
        work, matmuls = self.work, tile.products[0].matmuls
        blocks, rows = zip(*(self._measure(tile, x) for x in tile.products), strict=True)
        rows = tuple(work.merged(tile, row) for row in rows)
        divergence, block = DIVERGENCES[work.name], blocks[0]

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
        matrix, by_row, _ = matmuls.rounded(keep(block.row_mask, keep(block.class_mask, slope)))
        return work.from_total(total, tile)[0], None, Stored(matrix, by_row=by_row, total=total)

    def vjp(self, tile: Tile, wanted: Extras) -> TileGradients:
        stored = self.store(tile, wanted)[2] if tile.stored.matrix is None else tile.stored
        grads = differentiate(self.work.from_total, stored.total, tile, wanted)
        by_row = grads.d_logits if stored.by_row is None else grads.d_logits * stored.by_row
        return grads._replace(d_logits=Gradient(stored.matrix, by_row))

    def project(self, tile: Tile, wanted: Extras) -> tuple[Any, Any, Stored, Gradient]:
        outputs, aux, stored = self.store(tile, wanted)
        return outputs, aux, Stored(total=stored.total), Gradient(stored.matrix, stored.by_row)

    def from_projection(self, tile: Tile, wanted: Extras) -> tuple[Extras, Array]:
        grads = differentiate(self.work.from_total, tile.stored.total, tile, wanted)
        return grads.d_extras, grads.d_logits * tile.stored.projection

    def _measure(self, tile: Tile, product: Any) -> tuple[Block, RowStats]:
        if self.kernel is None:
            block = _block(tile, product.logits().astype(tile.products[0].dtype))
            return block, in_xla(1, block)
        kernel = dataclasses.replace(self.kernel, class_axis=product.matmuls.class_axis)
        row, logits = kernel.logits(_block(tile, product))
        return _block(tile, logits), row._replace(target_logit=None)


def _log_softmax(block: Block, row: RowStats) -> Array:
    assert row.sums.sum_exp_others is not None
    distance = keep(block.class_mask, keep(block.row_mask, block.values) - row.shift)
    total = keep(block.row_mask, row.sums.sum_exp_others, 1)
    return exponent(distance, block.scale) - jnp.log(total)


def _block(tile: Tile, values: Any) -> Block:
    """A block whose label is no class, so that `sum_exp_others` is the sum over all of them."""
    targets, columns, options = open_tile(tile)
    targets = targets._replace(label=jnp.full_like(targets.row_mask, -1, jnp.int32))
    return vary_alike(make_block(values, targets, columns, options))


@dataclasses.dataclass(frozen=True)
class Distillation:
    divergence: str

    def __call__(self, shard: Shard) -> tuple[Any, Any]:
        options, targets = shard.options, shard.targets
        loss, _ = shard.run(
            _Shortcut(_Divergence(options.vocab_axes, self.divergence), shard.kernel)
        )
        rows = to_rows(loss, None, targets)
        loss, _ = reduce_rows(rows, options.reduction, options.normalizer, options.batch_axes)
        return (loss, None) if options.reduction == "none" else (None, loss)
