"""The work of cross entropy on one tile of the fused head: the dense stages, by XLA or a kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.hopper.head_call import Factors, Kernel
from jaxloss._backends.scaled_exp import Exponentials, exponentials, factor_gradient
from jaxloss._drivers.head.run import open_tile
from jaxloss._drivers.head.tile import Extras, Pulled, Tile, Work, differentiate
from jaxloss._drivers.rule import attach, by_autodiff, summarise_tile
from jaxloss._drivers.stages import finish, make_block, merge_rows, weigh
from jaxloss._math.numerics import differentiated_as
from jaxloss._math.options import Plan
from jaxloss._math.stats import Block, Frame, Peak, Sums
from jaxloss._sharding.axes import Axes, vary_alike


@dataclasses.dataclass(frozen=True)
class Statistics(Work):
    """The sums of a tile. The rest of the loss lies outside the loop, and takes any cotangent."""

    plan: Plan

    def __call__(self, tile: Tile) -> tuple[Sums, Frame]:
        block = _block(tile, self.plan)
        if self.plan.implementation == "autodiff":
            return self.from_sums(tile, *by_autodiff(block)[1:])
        frame = tile.notes and tile.notes._replace(pivot=block.label)
        return self.from_sums(tile, *summarise_tile(block, frame))

    def from_sums(self, tile: Tile, frame: Frame, sums: Sums) -> tuple[Sums, Frame]:
        peak = frame.peak and Peak(frame.peak.value, frame.peak.column + open_tile(tile)[2].first)
        return sums, frame._replace(peak=peak)

    def pull_by(self, kernel: Kernel, tile: Tile, wanted: Extras, cotangent: Sums) -> Pulled:
        gradient = kernel.gradient(_block(tile, self.plan), _factors(tile), tile.notes, cotangent)
        # XLA drops the gradient that this replaces, and with it the logits.
        return self.pull(tile, wanted, cotangent)._replace(of_logits=gradient)


@dataclasses.dataclass(frozen=True)
class Loss(Work):
    """The weighted loss of whole rows, with their terms of the metrics as notes."""

    plan: Plan
    factored: bool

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

    def pull(self, tile: Tile, wanted: Extras, cotangent: Any) -> Pulled:
        if not self.factored:
            return super().pull(tile, wanted, cotangent)

        def factored(tile: Tile, cotangent: Any) -> Pulled:
            return self._pull_from(exponentials(_block(tile, self.plan)), tile, wanted, cotangent)

        # A factor of 0 would hide the tangent of its row's pivot.
        return _differentiated_plainly(factored, self, wanted)(tile, cotangent)

    def pull_by(self, kernel: Kernel, tile: Tile, wanted: Extras, cotangent: Any) -> Pulled:
        found = kernel.exponentials(_block(tile, self.plan), _factors(tile))
        return self._pull_from(found, tile, wanted, cotangent)

    def _pull_from(self, found: Exponentials, tile: Tile, wanted: Extras, cotangent: Any) -> Pulled:
        def call(probe: Sums, tile: Tile) -> tuple[Array, Any]:
            attached = attach(_block(tile, self.plan), found.frame, found.sums)
            return self.from_sums(tile, found.frame, jax.tree.map(jnp.add, attached, probe))

        probe = jax.tree.map(jnp.zeros_like, found.sums)
        outputs, notes, of_extras, of_sums = differentiate(call, probe, tile, wanted, cotangent)
        gradient = factor_gradient(_block(tile, self.plan), found, of_sums)
        return Pulled(outputs, notes, of_extras, *gradient)


@dataclasses.dataclass(frozen=True)
class _ByKernel(Work):
    portable: Statistics | Loss
    kernel: Kernel

    @property
    def axes(self) -> Axes:
        return self.portable.axes

    def __call__(self, tile: Tile) -> tuple[Any, Any]:
        if tile.notes is not None:  # Only a second derivative comes back for the sums.
            return self.portable(tile)
        block = _block(tile, self.portable.plan)
        frame, sums = self.kernel.statistics(*lax.stop_gradient((block, _factors(tile))))
        return self.portable.from_sums(tile, frame, attach(block, frame, sums))

    def pull(self, tile: Tile, wanted: Extras, cotangent: Any) -> Pulled:
        unfactored = isinstance(self.portable, Loss) and not self.portable.factored
        if unfactored or wanted.shared.temperature is not None:  # XLA has to form the logits.
            return self.portable.pull(tile, wanted, cotangent)

        def by_kernel(tile: Tile, cotangent: Any) -> Pulled:
            others = _with_bias(wanted, None)
            pulled = self.portable.pull_by(self.kernel, tile, others, cotangent)
            gradient = pulled.of_logits.astype(jnp.float32)
            by_row = jnp.ones_like(gradient[:, :1]) if pulled.by_row is None else pulled.by_row
            if wanted.by_class.bias is not None:
                of_bias = (gradient * by_row).sum(0, keepdims=True)
                pulled = pulled._replace(of_extras=_with_bias(pulled.of_extras, of_bias))
            return pulled._replace(by_row=by_row)

        return _differentiated_plainly(by_kernel, self.portable, wanted)(tile, cotangent)


def with_kernel(work: Statistics | Loss, kernel: Kernel | None) -> Work:
    return work if kernel is None else _ByKernel(work, kernel)


def _block(tile: Tile, plan: Plan) -> Block:
    return vary_alike(make_block(*open_tile(tile), plan))


def _factors(tile: Tile) -> Factors:
    return Factors(*tile.factors, tile.extras.by_class.bias)


def _with_bias(extras: Extras, bias: Array | None) -> Extras:
    return extras._replace(by_class=extras.by_class._replace(bias=bias))


def _differentiated_plainly(
    pull: Callable[[Tile, Any], Pulled], work: Work, wanted: Extras
) -> Callable[[Tile, Any], Pulled]:
    """`pull`, which gives a bfloat16 matrix and a factor for each row, with a plain twin."""

    def plain(tile: Tile, cotangent: Any) -> Pulled:
        pulled = Work.pull(work, tile, wanted, cotangent)
        ones = jnp.ones_like(pulled.of_logits[:, :1])
        return pulled._replace(of_logits=pulled.of_logits.astype(jnp.bfloat16), by_row=ones)

    return differentiated_as(pull, plain)
