"""Cross entropy on one tile of the fused head, computed by XLA or by the kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.hopper.head_call import Factors, HeadKernel
from jaxloss._backends.scaled_exp import Exponentials, exponentials, factor_gradient
from jaxloss._drivers.head.run import open_tile
from jaxloss._drivers.head.tile import Extras, Tile, TileGradients, Work, differentiate
from jaxloss._drivers.rule import attach, by_autodiff, summarise_tile
from jaxloss._drivers.stages import finish, make_block, merge_rows, weigh
from jaxloss._math.numerics import differentiated_as
from jaxloss._math.options import Plan
from jaxloss._math.stats import Argmax, Block, Frame, Sums
from jaxloss._sharding.axes import Axes, vary_alike


@dataclasses.dataclass(frozen=True)
class Statistics(Work):
    """The sums of a tile, with its frame as aux, for the "lean" and "unfused" schedules.

    The rest of the loss is computed outside the loop, so the sums can get any cotangent.
    """

    plan: Plan

    def __call__(self, tile: Tile) -> tuple[Sums, Frame]:
        block = _block(tile, self.plan)
        if self.plan.implementation == "autodiff":
            return self.from_sums(tile, *by_autodiff(block)[1:])
        frame = tile.aux and tile.aux._replace(target=block.label)
        return self.from_sums(tile, *summarise_tile(block, frame))

    def from_sums(self, tile: Tile, frame: Frame, sums: Sums) -> tuple[Sums, Frame]:
        argmax = frame.argmax and Argmax(
            frame.argmax.value, frame.argmax.column + open_tile(tile)[2].first
        )
        return sums, frame._replace(argmax=argmax)

    def vjp_by(
        self, kernel: HeadKernel, tile: Tile, wanted: Extras, cotangent: Sums
    ) -> TileGradients:
        gradient = kernel.gradient(_block(tile, self.plan), _factors(tile), tile.aux, cotangent)
        # XLA removes the `d_logits` that this replaces, and with it the matmul for the logits.
        return self.vjp(tile, wanted, cotangent)._replace(d_logits=gradient)


@dataclasses.dataclass(frozen=True)
class Loss(Work):
    """The weighted loss of whole rows, with the metrics' terms as aux, for the "fast" schedule."""

    plan: Plan
    scaled: bool  # Whether the gradient uses the method of `_backends.scaled_exp`.

    @property
    def axes(self) -> Axes:
        return self.plan.vocab_axes

    def __call__(self, tile: Tile) -> tuple[Array, Any]:
        return self.from_sums(tile, *summarise_tile(_block(tile, self.plan)))

    def from_sums(self, tile: Tile, frame: Frame, sums: Sums) -> tuple[Array, Any]:
        _, targets, columns, scalars = open_tile(tile)
        if self.axes:
            frame, sums = merge_rows(frame, sums, columns.first, scalars, self.plan)
        row = finish(frame, sums, targets, scalars, self.plan)
        rows = weigh(row, frame, targets, columns.class_weights is not None)
        return rows.loss, (rows.nll, rows.correct)

    def vjp(self, tile: Tile, wanted: Extras, cotangent: Any) -> TileGradients:
        if not self.scaled:
            return super().vjp(tile, wanted, cotangent)

        def scaled(tile: Tile, cotangent: Any) -> TileGradients:
            return self._vjp_from(exponentials(_block(tile, self.plan)), tile, wanted, cotangent)

        # Differentiating this would lose the target's tangent in a row whose factor is 0.
        return _differentiated_plainly(scaled, self, wanted)(tile, cotangent)

    def vjp_by(
        self, kernel: HeadKernel, tile: Tile, wanted: Extras, cotangent: Any
    ) -> TileGradients:
        found = kernel.exponentials(_block(tile, self.plan), _factors(tile))
        return self._vjp_from(found, tile, wanted, cotangent)

    def _vjp_from(
        self, found: Exponentials, tile: Tile, wanted: Extras, cotangent: Any
    ) -> TileGradients:
        def call(probe: Sums, tile: Tile) -> tuple[Array, Any]:
            attached = attach(_block(tile, self.plan), found.frame, found.sums)
            return self.from_sums(tile, found.frame, jax.tree.map(jnp.add, attached, probe))

        # These zeros are added to the sums, so their gradient is the sums' cotangent.
        probe = jax.tree.map(jnp.zeros_like, found.sums)
        outputs, aux, d_extras, d_sums = differentiate(call, probe, tile, wanted, cotangent)
        gradient = factor_gradient(_block(tile, self.plan), found, d_sums)
        return TileGradients(outputs, aux, d_extras, *gradient)


@dataclasses.dataclass(frozen=True)
class _ByKernel(Work):
    """Runs `portable` with the kernel, which computes the logits itself from `tile.factors`.

    XLA removes its own matmul for the logits unless a derivative needs it.
    """

    portable: Statistics | Loss
    kernel: HeadKernel

    @property
    def axes(self) -> Axes:
        return self.portable.axes

    def __call__(self, tile: Tile) -> tuple[Any, Any]:
        if tile.aux is not None:  # Only a second derivative recomputes the sums.
            return self.portable(tile)
        block = _block(tile, self.portable.plan)
        frame, sums = self.kernel.statistics(*lax.stop_gradient((block, _factors(tile))))
        return self.portable.from_sums(tile, frame, attach(block, frame, sums))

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
    return work if kernel is None else _ByKernel(work, kernel)


def _block(tile: Tile, plan: Plan) -> Block:
    return vary_alike(make_block(*open_tile(tile), plan))


def _factors(tile: Tile) -> Factors:
    return Factors(*tile.factors, tile.extras.by_class.bias)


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
        ones = jnp.ones_like(grads.d_logits[:, :1])
        return grads._replace(d_logits=grads.d_logits.astype(jnp.bfloat16), by_row=ones)

    return differentiated_as(vjp, plain)
