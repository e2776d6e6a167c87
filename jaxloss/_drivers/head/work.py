"""Cross entropy on one tile of the fused head, computed by XLA or by the kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.hopper.head_call import HeadKernel
from jaxloss._backends.scaled_exp import Exponentials, exponentials, factor_gradient
from jaxloss._drivers.head.run import open_tile
from jaxloss._drivers.head.tile import Extras, Tile, TileGradients, Work, differentiate
from jaxloss._drivers.rule import attach, by_autodiff, summarise_tile
from jaxloss._drivers.stages import finish, make_block, merge_shards, weigh
from jaxloss._math.merge import counted_from
from jaxloss._math.numerics import differentiated_as
from jaxloss._math.stats import Block, RowStats, Sums
from jaxloss._sharding.axes import vary_alike


@dataclasses.dataclass(frozen=True)
class Statistics(Work):
    """The sums of a tile, with its other statistics as aux, for "lean" and "unfused".

    The rest of the loss is computed outside the loop, so the sums can get any cotangent.
    """

    def __call__(self, logits: tuple[Array, ...], tile: Tile) -> tuple[Sums, RowStats]:
        block = _block(tile, *logits)
        if tile.extras.shared.implementation == "autodiff":
            return self.from_stats(tile, by_autodiff(block)[1])
        known = tile.aux and tile.aux._replace(target=block.label)
        return self.from_stats(tile, summarise_tile(block, known))

    def from_stats(self, tile: Tile, row: RowStats) -> tuple[Sums, RowStats]:
        others = row._replace(sums=Sums(), target=None)
        return row.sums, counted_from(open_tile(tile)[1].first, others)

    def vjp_by(
        self, kernel: HeadKernel, tile: Tile, wanted: Extras, cotangent: Sums
    ) -> TileGradients:
        d_extras = self.vjp(tile, wanted, cotangent).d_extras if jax.tree.leaves(wanted) else wanted
        d_logits = kernel.gradient(_block(tile), tile.aux, cotangent)
        return TileGradients(None, None, d_extras, d_logits)


@dataclasses.dataclass(frozen=True)
class Loss(Work):
    """The weighted loss of whole rows, with the metrics' terms as aux, for the "fast" schedule."""

    scaled: bool  # Whether the gradient uses the method of `_backends.scaled_exp`.

    def __call__(self, logits: tuple[Array, ...], tile: Tile) -> tuple[Array, Any]:
        return self.from_stats(tile, summarise_tile(_block(tile, *logits)))

    def from_stats(self, tile: Tile, row: RowStats) -> tuple[Array, Any]:
        targets, columns, options = open_tile(tile)
        if self.axes:
            row = merge_shards(counted_from(columns.first, row), options)
        rows = weigh(finish(row, targets, options), row, targets, options)
        return rows.loss, (rows.nll, rows.correct)

    def vjp(self, tile: Tile, wanted: Extras, cotangent: Any) -> TileGradients:
        if not self.scaled:
            return super().vjp(tile, wanted, cotangent)

        def scaled(tile: Tile, cotangent: Any) -> TileGradients:
            (logits,) = tile.logits()
            found = exponentials(_block(tile, logits))
            return self._vjp_from(found, logits, tile, wanted, cotangent)

        # Differentiating this would lose the target's tangent in a row whose factor is 0.
        return _differentiated_plainly(scaled, self, wanted)(tile, cotangent)

    def vjp_by(
        self, kernel: HeadKernel, tile: Tile, wanted: Extras, cotangent: Any
    ) -> TileGradients:
        return self._vjp_from(kernel.exponentials(_block(tile)), None, tile, wanted, cotangent)

    def _vjp_from(
        self, found: Exponentials, logits: Array | None, tile: Tile, wanted: Extras, cotangent: Any
    ) -> TileGradients:
        def call(probe: Sums, tile: Tile) -> tuple[Array, Any]:
            row = attach(_block(tile, logits), found.row._replace(target_logit=None))
            return self.from_stats(tile, row.with_sums(jax.tree.map(jnp.add, row.sums, probe)))

        # These zeros are added to the sums, so their gradient is the sums' cotangent.
        probe = jax.tree.map(jnp.zeros_like, found.row.sums)
        outputs, aux, d_extras, d_sums = differentiate(call, probe, tile, wanted, cotangent)
        gradient = factor_gradient(_block(tile, logits), found, d_sums)
        return TileGradients(outputs, aux, d_extras, *gradient)


@dataclasses.dataclass(frozen=True)
class _ByKernel(Work):
    """Runs `portable` with the kernel.

    XLA forms the logits only for derivatives that the kernel cannot give: second derivatives, the
    temperature's, and those of "fast" with label smoothing.
    """

    portable: Statistics | Loss
    kernel: HeadKernel

    def evaluate(self, tile: Tile) -> tuple[Any, Any]:
        if tile.aux is not None:  # Only a second derivative recomputes the sums.
            return self.portable.evaluate(tile)
        block = _block(tile)
        row = self.kernel.statistics(lax.stop_gradient(block))
        return self.portable.from_stats(tile, attach(block, row))

    def vjp(self, tile: Tile, wanted: Extras, cotangent: Any) -> TileGradients:
        unfactored = isinstance(self.portable, Loss) and not self.portable.scaled
        if unfactored or wanted.shared.temperature is not None:  # XLA has to compute the logits.
            return self.portable.vjp(tile, wanted, cotangent)

        def by_kernel(tile: Tile, cotangent: Any) -> TileGradients:
            others = _with_bias(wanted, None)
            grads = self.portable.vjp_by(self.kernel, tile, others, cotangent)
            gradient = grads.d_logits.astype(jnp.float32)
            by_row = jnp.ones_like(gradient[:, :1]) if grads.by_row is None else grads.by_row
            if wanted.by_class.bias is not None:
                d_bias = (gradient * by_row).sum(0, keepdims=True)
                grads = grads._replace(d_extras=_with_bias(grads.d_extras, d_bias))
            return grads._replace(by_row=by_row)

        return _differentiated_plainly(by_kernel, self.portable, wanted)(tile, cotangent)


def with_kernel(work: Statistics | Loss, kernel: HeadKernel | None) -> Work:
    return work if kernel is None else _ByKernel(work.axes, work, kernel)


def _block(tile: Tile, logits: Array | None = None) -> Block:
    """The tile's block, with the bias. Without `logits`, its values are the `Product`."""
    bias = tile.extras.by_class.bias
    values: Any = dataclasses.replace(tile.products[0], bias=bias)
    if logits is not None:
        values = logits if bias is None else logits + bias
    return vary_alike(make_block(values, *open_tile(tile)))


def _with_bias(extras: Extras, bias: Array | None) -> Extras:
    return extras._replace(by_class=extras.by_class._replace(bias=bias))


def _differentiated_plainly(
    vjp: Callable[[Tile, Any], TileGradients], work: Work, wanted: Extras
) -> Callable[[Tile, Any], TileGradients]:
    """`vjp`, replaced by the plain `Work.vjp` when it is itself differentiated.

    Both return `d_logits` in bfloat16, with a factor for each row.
    """

    def plain(tile: Tile, cotangent: Any) -> TileGradients:
        grads = Work.vjp(work, tile, wanted, cotangent)
        if cotangent is not None:  # The results are known from the forward pass.
            grads = grads._replace(outputs=None, aux=None)
        ones = jnp.ones_like(grads.d_logits[:, :1])
        return grads._replace(d_logits=grads.d_logits.astype(jnp.bfloat16), by_row=ones)

    return differentiated_as(vjp, plain)
